"""The model.yml of PaddleX 1, PaddleX 2 and PaddleRS.

PaddleX 1 writes sizes as [width, height], and resizes floats. The later two write [height, width],
and resize bytes until a step has made floats of them.
"""

from pathlib import Path
from typing import Any, Literal

import numpy as np

from segserve.configs.config import (
    IMAGENET,
    Config,
    Section,
    UnservedInstances,
    in_pixel_units,
    names_by_id,
    validated,
    validated_step,
)
from segserve.configs.yaml_file import read_yaml
from segserve.errors import ModelError, quoted
from segserve.geometry import Size
from segserve.imaging.preprocess import transforms
from segserve.imaging.preprocess.transforms import OpenCvFilter, PerChannel, Side, Sides, Transform

FILE = "model.yml"


class _Step(Section):
    def transform(self, version_1: bool, on_bytes: bool) -> Transform | None:
        """`version_1` says that the file is PaddleX 1's."""
        return None


class _Decode(_Step):
    to_rgb: bool = True
    use_stretch: Literal[False] = False
    # These matter only for radar, for samples of over 8 bits, and for what is returned.
    to_uint8: bool = True
    decode_bgr: bool = True
    decode_sar: bool = True
    read_geo_info: bool = False


class _Resize(_Step):
    target_size: Sides
    interp: OpenCvFilter = "LINEAR"
    keep_ratio: bool = False

    def transform(self, version_1: bool, on_bytes: bool) -> Transform:
        kind = transforms.ResizeToFit if self.keep_ratio else transforms.Resize
        return kind(
            target_size=_sides(self.target_size, version_1), interp=self.interp, on_bytes=on_bytes
        )


class _ResizeByShort(_Step):
    short_size: Side
    max_size: int = -1
    interp: OpenCvFilter = "LINEAR"

    def transform(self, version_1: bool, on_bytes: bool) -> Transform:
        how: dict[str, Any] = {
            "interp": "NEAREST" if version_1 else self.interp,
            "on_bytes": on_bytes,
        }
        if self.max_size <= 0:
            return transforms.ResizeByShort(short_size=self.short_size, **how)
        bounds = [self.max_size, min(self.max_size, self.short_size)]
        return validated(transforms.Resize, {"target_size": bounds, "keep_ratio": True, **how})


class _ResizeByLong(_Step):
    long_size: Side
    interp: OpenCvFilter = "LINEAR"

    def transform(self, version_1: bool, on_bytes: bool) -> Transform:
        return transforms.ResizeByLong(
            long_size=self.long_size, interp=self.interp, on_bytes=on_bytes
        )


class _Normalize(_Step):
    mean: PerChannel | None = None
    std: PerChannel | None = None
    min_val: PerChannel = (0,)
    max_val: PerChannel = (255,)
    is_scale: bool = True  # The frameworks themselves scale whatever this says.
    apply_to_tar: bool = True

    def transform(self, version_1: bool, on_bytes: bool) -> Transform:
        usual = transforms.Normalize() if version_1 else IMAGENET
        try:
            span = np.subtract(self.max_val, self.min_val)
            mean = self.min_val + span * (self.mean or usual.mean)
            std = span * (self.std or usual.std)
        except ValueError:
            raise ModelError(
                "the lists of Normalize differ in length; give a value for each band"
            ) from None
        return in_pixel_units(mean.tolist(), std.tolist())


class _Padding(_Step):
    target_size: Sides | None = None
    size_divisor: Side = 32
    pad_mode: Literal[0, 1, 2] = 0
    offsets: Any = None
    im_padding_value: PerChannel = (127.5,)
    label_padding_value: Any = None

    def transform(self, version_1: bool, on_bytes: bool) -> Transform:
        return transforms.PadTo(
            min_size=_sides(self.target_size, version_1) if self.target_size else None,
            size_divisor=None if self.target_size else self.size_divisor,
            align=("start", "center", "end")[self.pad_mode],
            im_padding_value=self.im_padding_value,
        )


_STEPS: dict[str, type[_Step]] = {
    "Resize": _Resize,
    "ResizeByShort": _ResizeByShort,
    "ResizeByLong": _ResizeByLong,
    "Normalize": _Normalize,
    **dict.fromkeys(("Padding", "Pad"), _Padding),
    **dict.fromkeys(("Decode", "DecodeImg", "ImgDecoder"), _Decode),
}


def _sides(size: Size, version_1: bool) -> Size:
    return size if version_1 else Size(*size.shape)


def read(path: Path) -> Config:
    content = read_yaml(path)
    about = content.get("_Attributes") if isinstance(content, dict) else None
    if not isinstance(about, dict) or not isinstance(content.get("Transforms"), list):
        raise ModelError("has no _Attributes and Transforms; use the one that the export wrote")
    kind = about.get("model_type")
    if kind != "segmenter":
        raise UnservedInstances(f"is for a {quoted(kind)}, not a segmenter;")
    version_1 = "TransformsMode" in content or str(content.get("version")).startswith("0.1.")
    listed = [_step(entry, number) for number, entry in enumerate(content["Transforms"], 1)]
    steps = []
    on_bytes = not version_1
    for step in filter(None, listed):
        transform = step.transform(version_1, on_bytes)
        if transform:
            steps.append(transform)
        if isinstance(step, _Normalize | _Padding):
            on_bytes = False
    bgr = any(isinstance(step, _Decode) and not step.to_rgb for step in listed)
    notes = []
    if any(isinstance(step, _Padding) and step.pad_mode for step in listed):
        notes.append(
            "the padding is cropped where it was added; the framework swaps x and y, which misplaces its mask"
        )
    # Normalize then scales the samples by itself, from the units that the sensor gave.
    deep = any(isinstance(step, _Normalize) and max(step.max_val) > 255 for step in listed)
    decoder = next((step for step in listed if isinstance(step, _Decode)), None)
    unscaled = deep or bool(decoder and not decoder.to_uint8)
    decoding = transforms.DecodeRaster()
    if "in_channels" in about:  # Only PaddleRS writes this.
        # Its beta, whose decoder is not among the transforms, takes a TIFF for BGR.
        beta = not any("DecodeImg" in entry for entry in content["Transforms"])
        decoding = transforms.DecodeRaster(
            equalize=decoder.to_uint8 if decoder else not deep, reverse_tiff_bands=beta and not bgr
        )
        steps.append(decoding)
    return Config(
        FILE,
        tuple(steps),
        labels=names_by_id(about.get("labels") or ()),
        bgr=bgr or content.get("TransformsMode") == "BGR",
        notes=tuple(notes),
        onnx="model.onnx",
        serve={"range": "raw"} if unscaled and not decoding.equalize else {},
    )


def _step(entry: Any, number: int) -> _Step | None:
    if not isinstance(entry, dict) or len(entry) != 1:
        raise ModelError(f"transform {number} is {quoted(entry)}, not a name with its arguments")
    ((name, arguments),) = entry.items()
    if str(name).startswith("Arrange"):  # It only packs the pixels into a tensor.
        return None
    return validated_step(_STEPS, name, arguments or {}, number)
