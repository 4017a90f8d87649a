"""Preprocessing for ONNX files that carry none, and `segserve add`'s changes to any config."""

from dataclasses import dataclass, replace
from typing import Any

from segserve.configs.config import IMAGENET, Config, Postprocess
from segserve.configs.huggingface import longest_edge
from segserve.errors import SetupError
from segserve.geometry import Size
from segserve.imaging.preprocess.transforms import (
    DivideByMax,
    MinMaxScale,
    Normalize,
    PadTo,
    Resize,
    ResizeAround,
    ResizeShortestEdge,
    Resizing,
    Standardize,
    Transform,
)


def _rembg(side: int, normalize: Normalize) -> Config:
    resize = Resize(target_size=Size(side, side), interp="PILLOW_LANCZOS")
    return Config("", (resize, DivideByMax(), normalize), Postprocess(min_max=True))


def _plain(scaling: Transform) -> Config:
    return Config("", (Resize(target_size=-1, on_bytes=True), scaling))


PRESETS = {
    "imagenet": _plain(IMAGENET),
    "unscaled": _plain(Normalize(mean=(0,), std=(1,), divisor=1)),
    "zscore": _plain(Standardize()),
    "torchvision": Config(
        "", (ResizeShortestEdge(shortest_edge=520, interp="PILLOW_BILINEAR"), IMAGENET)
    ),
    "u2net": _rembg(320, IMAGENET),
    "isnet": _rembg(1024, Normalize(mean=(0.5,), std=(1,))),
    "birefnet": _rembg(1024, IMAGENET),
    "modnet": Config("", (ResizeAround(interp="AREA"), Normalize()), scores="probabilities"),
}

SAM_SIZE = Size(1024, 1024)
# These are for an encoder and a decoder. Each gives what the encoder's first layer must see.
PROMPTED_PRESETS: dict[str, tuple[Transform, ...]] = {
    "sam": (longest_edge(1024), IMAGENET, PadTo(min_size=SAM_SIZE, im_padding_value=(0,))),
    "medsam": (
        Resize(target_size=SAM_SIZE, interp="SPLINE", on_bytes=True),
        MinMaxScale(),
        Normalize(mean=(0,), std=(1,)),
    ),
    "sam2": (Resize(target_size=SAM_SIZE, interp="PILLOW_BILINEAR"), IMAGENET),
}


def prompted_steps(preset: str, size: Size = SAM_SIZE) -> tuple[Transform, ...]:
    """A prompted preset's steps, for an encoder that takes this size."""
    return tuple(_at_size(step, size) for step in PROMPTED_PRESETS[preset])


def _at_size(step: Transform, size: Size) -> Transform:
    """The same step for another size, so that a letterbox stays a letterbox."""
    keys = (key for key in ("target_size", "min_size") if getattr(step, key, None))
    return step.model_copy(update=dict.fromkeys(keys, size))


@dataclass(frozen=True)
class Overrides:
    """The values of --size, --mean and --std."""

    size: Size | None = None
    one_side: bool = False
    """Whether the size was one number, which a resize that keeps the ratio takes for its own."""
    normalize: Normalize | None = None
    """Only the fields that were given are set."""

    def __bool__(self) -> bool:
        return bool(self.size or self.normalize)

    @property
    def gives_mean_and_std(self) -> bool:
        return bool(self.normalize and {"mean", "std"} <= self.normalize.model_fields_set)

    def apply(self, config: Config) -> Config:
        steps = config.steps
        if self.size and config.postprocess.family:
            steps = tuple(_at_size(step, self.size) for step in steps)
        elif self.size:
            old = next((step for step in steps if isinstance(step, Resizing)), None)
            others = (step for step in steps if not isinstance(step, Resizing | PadTo))
            steps = (self._resize(old, self.size), *others)
        if self.normalize:
            given = self.normalize.model_dump(exclude_unset=True)
            old_scaling = next((step for step in steps if isinstance(step, Normalize)), None)
            if self.gives_mean_and_std:
                new = self.normalize
            elif old_scaling and not old_scaling.divisor:
                new = old_scaling.model_copy(update=given)
            else:
                raise SetupError(
                    "nothing else gives a mean and std here; give both --mean and --std"
                )
            steps = tuple(new if isinstance(s, Normalize | Standardize) else s for s in steps)
            if new not in steps:
                steps = (*steps, new)
        return replace(config, steps=steps)

    def _resize(self, old: Resizing | None, size: Size) -> Transform:
        if self.one_side and isinstance(old, ResizeShortestEdge | ResizeAround):
            return old.model_copy(update={"shortest_edge": size.width})
        how: dict[str, Any] = {}
        if old:
            how = old.model_dump(include=set(Resizing.model_fields), exclude_unset=True)
        return Resize(target_size=size, **how)
