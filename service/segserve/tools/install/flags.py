"""The arguments of `segserve add`, and the preprocessing that they give a model."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from segserve.configs import presets
from segserve.configs.config import Config
from segserve.configs.presets import PRESETS, PROMPTED_PRESETS, Overrides
from segserve.errors import SetupError
from segserve.geometry import Size
from segserve.models.folder import SAM_WITHOUT_CONFIG
from segserve.predictors.instances.families import family_of
from segserve.runtime.graph import files
from segserve.runtime.input_spec import possible_inputs
from segserve.tools.install.previous import is_sam_2

_NO_PREPROCESSING = (
    "the source does not say how its training images were prepared, and a guess would give wrong "
    "masks. Give --mean and --std, such as 0.5 and 0.5 for PaddleSeg's default or 0 and 1 for pixels "
    f"from 0 to 1; or a --preset ({', '.join(PRESETS)}); or the export's folder, with its config"
)
_NO_SAM_PREPROCESSING = (
    "these flags do not say all of this SAM's preprocessing. Add --preset sam, which keeps a photo's "
    "shape and pads it, or --preset medsam; or give all of --mean, --std and --size, which stretches it"
)


@dataclass(frozen=True)
class AddRequest:
    """The arguments of `segserve add`."""

    source: str
    name: str | None
    version: str | None
    sha256: str | None
    force: bool
    preset: str | None
    overrides: Overrides
    serve: dict[str, Any]
    """The keys of serve.yaml that flags give."""

    @property
    def overridden(self) -> bool:
        return bool(self.preset or self.overrides)

    @property
    def says_all(self) -> bool:
        """Whether the flags give the preprocessing by themselves."""
        return bool(self.preset or self.overrides.gives_mean_and_std)


def check_preset(preset: str | None, prompted: bool) -> None:
    if preset and prompted and preset not in PROMPTED_PRESETS:
        raise SetupError(
            f"--preset {preset} is not for a prompted model; use one of {', '.join(PROMPTED_PRESETS)}"
        )
    if preset in PROMPTED_PRESETS and not prompted:
        raise SetupError(
            f"--preset {preset} is for an encoder and a decoder; give the folder that has both"
        )


def with_flags(own: Config | None, request: AddRequest, onnx: Path) -> Config:
    """The config of a model of one graph."""
    overrides = request.overrides
    family = own.postprocess.family if own else None
    row = family_of(own) if own else None
    if (row and row.preprocesses_itself) or (family and request.preset):
        raise SetupError(
            "this instance model has its own preprocessing; leave out --preset, --size, --mean and --std"
        )
    if not request.preset:
        if not (own or request.says_all):
            raise SetupError(_NO_PREPROCESSING)
        return overrides.apply(own or Config("", ()))
    width, height = possible_inputs(files.read(onnx))[0].fixed
    if width and height and not overrides.size:  # Otherwise the image would be resized twice.
        overrides = replace(overrides, size=Size(width, height))
    return overrides.apply(replace(PRESETS[request.preset], labels=own.labels if own else ()))


def prompted_with_flags(
    own: Config | None, preset: str | None, overrides: Overrides, encoder: Path
) -> Config:
    """The config of an encoder and a decoder, from --size, --mean or --std over the rest."""
    if own and own.steps and not preset:
        steps = own.steps
    elif preset and not (preset == "sam" and is_sam_2(encoder)):
        steps = presets.prompted_steps(preset, _size_of(encoder))
    elif is_sam_2(encoder) or (overrides.size and overrides.gives_mean_and_std):
        steps = presets.prompted_steps("sam2", _size_of(encoder))  # These stretch the photo.
    else:
        raise SetupError(_NO_SAM_PREPROCESSING)
    return overrides.apply(replace(SAM_WITHOUT_CONFIG, steps=steps))


def _size_of(encoder: Path) -> Size:
    """The size that the encoder's graph fixes, else SAM's own."""
    inputs = files.interface(encoder)[0]
    dims = [dim.dim_value for value in inputs[:1] for dim in value.type.tensor_type.shape.dim]
    sides = [length for length in dims if length > 4]  # The others are the batch and the channels.
    return Size(sides[1], sides[0]) if len(sides) == 2 else presets.SAM_SIZE
