"""How an image becomes a network's input: its bands, its scale and its transforms."""

from dataclasses import dataclass, replace
from typing import Any

from segserve.errors import BadOption
from segserve.imaging.io.bands import BandSelection, SampleRange, select_bands
from segserve.imaging.io.source import Source
from segserve.imaging.preprocess.preprocessor import Preprocessor
from segserve.options import Options
from segserve.runtime.input_spec import InputSpec

_BGRA = (2, 1, 0, 3)


@dataclass(frozen=True)
class ImageInput:
    """A model's preprocessing, with the defaults that serve.yaml gives it."""

    spec: InputSpec
    preprocessor: Preprocessor
    bands: tuple[int, ...] | None = None
    range: SampleRange | None = None
    reverses_tiff_bands: bool = False
    multiplies_alpha: bool = False
    """Whether training read a TIFF as OpenCV does, with its colours times an unassociated alpha."""

    def select(self, source: Source, options: Options) -> BandSelection:
        preprocessor = self.preprocessor
        numbers = options.bands or self.bands
        samples = options.range or self.range
        if (
            self.reverses_tiff_bands
            and source.is_tiff
            and source.bands.count == preprocessor.channels == 3
        ):
            numbers = numbers or (3, 2, 1)
        if preprocessor.standardizes:  # A z-score is the same on any scale.
            samples = samples or "raw"
        selection = select_bands(
            source.bands,
            preprocessor.channels,
            preprocessor.bgr,
            numbers,
            samples,
            preprocessor.decoding.equalize,
        )
        if options.range == "raw" and selection.gives_floats and self.spec.takes_pixels:
            raise BadOption(
                "the network is fed bytes, which cannot hold raw samples; give range=LOW,HIGH"
            )
        as_in_training = self.multiplies_alpha and selection.indexes == _BGRA
        if as_in_training and source.bands.unassociated_alpha:
            return replace(selection, multiplies_alpha=True)
        return selection

    def describe(self) -> dict[str, Any]:
        spec, steps = self.spec, self.preprocessor.steps
        transforms = [step.describe() for step in steps]
        if (
            any(spec.fixed)
            and (Preprocessor(steps, spec.channels).usual_size or (None, None)) != spec.fixed
        ):
            transforms.append({"type": "StretchToGraph", "target_size": list(spec.fixed)})
        return {
            "input": spec.describe() | {"channel_order": "bgr" if self.preprocessor.bgr else "rgb"},
            "transforms": transforms,
            "bands": list(self.bands) if self.bands else None,
            "range": list(self.range) if isinstance(self.range, tuple) else self.range,
        }
