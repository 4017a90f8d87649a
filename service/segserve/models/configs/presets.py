"""Preprocessing for ONNX files that carry none, and `segserve add`'s changes to any config."""

from dataclasses import dataclass, replace
from typing import Any

from segserve.geometry import Size
from segserve.imaging.preprocess.transforms import (
    DivideByMax,
    Normalize,
    PadTo,
    Resize,
    ResizeAround,
    ResizeShortestEdge,
    Resizing,
    Transform,
)
from segserve.models.configs.config import IMAGENET, Config, Postprocess


def _rembg(side: int, normalize: Normalize) -> Config:
    resize = Resize(target_size=Size(side, side), interp="PILLOW_LANCZOS")
    return Config("", (resize, DivideByMax(), normalize), Postprocess(min_max=True))


_SAME_SIZE = Postprocess(same_size=True)
PRESETS = {
    "imagenet": Config("", (Resize(target_size=-1, on_bytes=True), IMAGENET), _SAME_SIZE),
    "torchvision": Config(
        "", (ResizeShortestEdge(shortest_edge=520, interp="PILLOW_BILINEAR"), IMAGENET), _SAME_SIZE
    ),
    "u2net": _rembg(320, IMAGENET),
    "isnet": _rembg(1024, Normalize(mean=(0.5,), std=(1,))),
    "birefnet": _rembg(1024, IMAGENET),
    "modnet": Config("", (ResizeAround(interp="AREA"), Normalize()), scores="probabilities"),
}
GUESS = Config(
    "",
    (Normalize(),),
    notes=(
        "the preprocessing is a guess (mean and std 0.5, PaddleSeg's default), so masks may be "
        f"wrong; add the model again with --preset ({', '.join(PRESETS)}), or --mean and --std",
    ),
)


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

    def apply(self, config: Config) -> Config:
        steps = config.steps
        if self.size:
            old = next((step for step in steps if isinstance(step, Resizing)), None)
            others = (step for step in steps if not isinstance(step, Resizing | PadTo))
            steps = (self._resize(old, self.size), *others)
        if self.normalize:
            given = self.normalize.model_dump(exclude_unset=True)
            steps = tuple(
                s.model_copy(update=given) if isinstance(s, Normalize) else s for s in steps
            )
        return replace(config, steps=steps)

    def _resize(self, old: Resizing | None, size: Size) -> Transform:
        if self.one_side and isinstance(old, ResizeShortestEdge | ResizeAround):
            return old.model_copy(update={"shortest_edge": size.width})
        how: dict[str, Any] = {}
        if old:
            how = old.model_dump(include=set(Resizing.model_fields), exclude_unset=True)
        return Resize(target_size=size, **how)
