"""MMDeploy's pipeline.json, for MMSegmentation's models."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from segserve.configs.config import (
    Config,
    Postprocess,
    Section,
    UnservedInstances,
    in_pixel_units,
    read_json,
    validated,
    validated_step,
)
from segserve.configs.names import first_file
from segserve.errors import ModelError, quoted
from segserve.geometry import Size
from segserve.imaging.preprocess import transforms
from segserve.imaging.preprocess.transforms import PerChannel, Side, Sides, Transform

FILE = "pipeline.json"
VERSION_FILE = "deploy.json"
_FILTERS: dict[str, Any] = {
    "nearest": "NEAREST",
    "bilinear": "LINEAR",
    "bicubic": "CUBIC",
    "area": "AREA",
    "lanczos": "LANCZOS4",
}
# These only pack the pixels into a tensor.
_NO_EFFECT = ("ImageToTensor", "DefaultFormatBundle", "Collect", "PackSegInputs")
_DEFAULT_THRESHOLD = 0.3


class _LoadImageFromFile(Section):
    to_float32: Literal[False] = False
    color_type: Literal["color"] = "color"
    backend_args: Any = None
    file_client_args: Any = None


class _Resize(Section):
    size: Sides
    keep_ratio: bool = False
    interpolation: Literal["nearest", "bilinear", "bicubic", "area", "lanczos"] = "bilinear"
    backend: Literal["cv2"] = "cv2"

    def transform(self) -> Transform:
        return transforms.Resize(
            target_size=self.size,
            keep_ratio=self.keep_ratio,
            interp=_FILTERS[self.interpolation],
            on_bytes=True,
            round_half_up=True,
        )


class _Normalize(Section):
    mean: PerChannel
    std: PerChannel
    to_rgb: bool = True

    def transform(self) -> Transform:
        return in_pixel_units(self.mean, self.std)


class _Pad(Section):
    size: Sides | None = None
    size_divisor: Side | None = None
    pad_val: PerChannel = (0,)

    def transform(self) -> Transform:
        return transforms.PadTo(
            min_size=self.size, size_divisor=self.size_divisor, im_padding_value=self.pad_val
        )


class _Head(Section, extra="ignore"):
    """The decode head's config, most of which describes layers that are in the graph."""

    align_corners: bool = False
    threshold: float | None = Field(None, gt=0, lt=1)
    num_classes: int = 0
    out_channels: int | None = None


_STEPS: dict[str, type[Section]] = {
    "LoadImageFromFile": _LoadImageFromFile,
    "Resize": _Resize,
    "Normalize": _Normalize,
    "Pad": _Pad,
}


def read(path: Path) -> Config:
    try:
        tasks = [dict(task) for task in read_json(path)["pipeline"]["tasks"]]
        listed = [
            dict(t) for task in tasks if task["module"] == "Transform" for t in task["transforms"]
        ]
    except (KeyError, TypeError, ValueError):
        raise ModelError("is not MMDeploy's; export the model again with --dump-info") from None
    head = validated(_Head, _head_of(tasks), "the decode head")
    parsed = [_step(entry, number) for number, entry in enumerate(listed, 1)]
    steps = [step for step in parsed if step]
    if _gives_height_first(first_file(path.parent, [VERSION_FILE])):
        steps = [
            s.model_copy(update={"size": Size(*s.size.shape)}) if isinstance(s, _Resize) else s
            for s in steps
        ]
    one_channel = (head.out_channels or head.num_classes) == 1
    return Config(
        FILE,
        tuple(s.transform() for s in steps if isinstance(s, _Resize | _Normalize | _Pad)),
        Postprocess(
            align_corners=head.align_corners,
            threshold=(head.threshold or _DEFAULT_THRESHOLD) if one_channel else None,
        ),
        bgr=not any(isinstance(step, _Normalize) and step.to_rgb for step in steps),
        onnx="end2end.onnx",
    )


def _gives_height_first(path: Path | None) -> bool:
    """MMDeploy wrote a Resize's size as [height, width] before its version 1.1."""
    version = re.match(r"v?(\d+)\.(\d+)", str(read_json(path).get("version"))) if path else None
    return bool(version and (int(version[1]), int(version[2])) < (1, 1))


def _head_of(tasks: list[dict[str, Any]]) -> Any:
    last = tasks[-1] if tasks else {}
    if last.get("component") != "ResizeMask":
        raise UnservedInstances(
            f"ends in {quoted(last.get('component'))}, not in MMSegmentation's ResizeMask;"
        )
    params = last.get("params") or {}
    return params[-1] if isinstance(params, list) else params  # A cascade lists several heads.


def _step(entry: dict[str, Any], number: int) -> Section | None:
    name = str(entry.pop("type", None))
    if name in _NO_EFFECT:
        return None
    return validated_step(_STEPS, name, entry, number)
