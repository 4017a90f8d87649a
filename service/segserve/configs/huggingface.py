"""Hugging Face: an image processor's settings, and the names in config.json."""

import math
import re
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import Field, PositiveFloat

from segserve.configs.config import (
    IMAGENET,
    Config,
    Postprocess,
    Section,
    UnservedInstances,
    in_pixel_units,
    names_by_id,
    read_json,
    validated,
)
from segserve.configs.names import first_file, tidied
from segserve.errors import ModelError, quoted, suggest
from segserve.geometry import Size
from segserve.imaging.preprocess import transforms
from segserve.imaging.preprocess.geometry_ops import PILLOW_FILTERS
from segserve.imaging.preprocess.transforms import Normalize, PerChannel, Side, Transform

# transformers 5 saves a whole processor in the first, with each part's settings under its own key.
FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
NAMES_FILE = "config.json"
_PARTS = ("image_processor", "video_processor")
_CLASS_KEYS = ("image_processor_type", "feature_extractor_type", "video_processor_type")
# These say how labels are prepared for training, or in what container the pixels are returned.
_NO_EFFECT = {
    *(*_CLASS_KEYS, "processor_class", "_processor_class"),
    *("_valid_processor_keys", "do_reduce_labels", "reduce_labels", "ignore_index", "num_labels"),
    *("do_convert_rgb", "data_format", "default_to_square", "device", "disable_grouping"),
    *("return_tensors", "do_flip_channels", "transformers_version"),
    *("mask_size", "mask_pad_size", "format", "do_convert_annotations", "return_metadata"),
    *("do_sample_frames", "fps", "num_frames", "return_segmentation_masks"),
}
_RENAMED = {"_max_size": "max_size", "size_divisibility": "size_divisor"}
_NORMALIZED = {"do_normalize": True, "image_mean": 0.5, "image_std": 0.5}
_IMAGENET = _NORMALIZED | {"image_mean": IMAGENET.mean, "image_std": IMAGENET.std}
_QUERIES = _IMAGENET | {"size": 800, "max_size": 1333, "size_divisor": 32, "pad_size": None}
# A key that a file leaves out takes its class's default. A class reads no key but its own.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "Segformer": _IMAGENET | {"size": 512},
    "ViT": _NORMALIZED | {"size": 224},
    "DPT": _NORMALIZED
    | {"size": 384, "resample": 3, "keep_aspect_ratio": False, "ensure_multiple_of": 1}
    | {"do_pad": False, "size_divisor": None},
    "Beit": _NORMALIZED | {"size": 256, "resample": 3, "do_center_crop": True, "crop_size": 224},
    "MobileNetV2": _NORMALIZED | {"size": 256, "do_center_crop": True, "crop_size": 224},
    "MobileViT": {"size": 224, "do_center_crop": True, "crop_size": 256}
    | {"do_flip_channel_order": True},
    "MaskFormer": _QUERIES,
    "Mask2Former": _QUERIES,
    "Sam": _IMAGENET | {"size": {"longest_edge": 1024}, "do_pad": True, "pad_size": 1024},
    "Sam2": _IMAGENET | {"size": 1024},
    "RfDetr": _IMAGENET | {"size": {"shortest_edge": 800, "longest_edge": 1333}},
    # The hub's background removers name this class, which only transformers.js has.
    "Image": {"size": None, "size_divisor": None, "do_pad": False, "do_normalize": False}
    | {"image_mean": None, "image_std": None},
}
_EVERY_CLASS = {"do_resize": True, "resample": 2, "do_rescale": True, "rescale_factor": 1 / 255}
_NUMBER_IS_SHORTEST_EDGE = ("MobileNetV2", "MobileViT", "MaskFormer", "Mask2Former")
_ROUND_UP_TO_DIVISOR = ("MaskFormer", "Mask2Former")
_PAD_ONLY_BATCHES = ("MaskFormer", "Mask2Former", "RfDetr")
# These share their processors with segmentation models, and some even give a picture.
_OTHER_TASKS = ("DepthEstimation", "Classification", "MaskedImageModeling", "ObjectDetection")
_PRESET_FIX = "give segserve add this folder with a --preset, or with --size, --mean and --std"


class _Size(Section):
    height: Side | None = None
    width: Side | None = None
    shortest_edge: Side | None = None
    longest_edge: Side | None = None


class _Processor(Section):
    do_resize: bool
    size: _Size
    resample: Literal[0, 1, 2, 3, 4, 5]
    do_rescale: bool
    rescale_factor: PositiveFloat
    max_size: Side | None = None
    size_divisor: int | None = Field(None, ge=0, le=1024)
    keep_aspect_ratio: bool = False
    ensure_multiple_of: Side = 1
    do_center_crop: bool = False
    crop_size: _Size | None = None
    do_normalize: bool = False
    image_mean: PerChannel = (0,)
    image_std: PerChannel = (1,)
    do_flip_channel_order: bool = False
    do_pad: bool = False
    pad_size: _Size | None = None


def holds_no_settings(path: Path) -> bool:
    """Before version 5, transformers kept the image processor out of processor_config.json."""
    if tidied(path.name) != FILES[0]:
        return False
    try:
        content = read_json(path)
    except ModelError:  # Reading it as the config reports this.
        return False
    return not any(key in content for key in (*_PARTS, *_CLASS_KEYS))


def read(path: Path) -> Config:
    content = read_json(path)
    content = next((content[part] for part in _PARTS if part in content), content)
    if not isinstance(content, dict):
        raise ModelError("image_processor must hold keys and values")
    name = _class_name(content)
    processor = _settings(name, content)
    resizes, notes = _resizes(processor, name)
    padding = _padding(processor)
    prompted = name.startswith("Sam")
    if padding and not prompted:
        notes += (
            "the processor's padding is cropped off; transformers stretches it over the photo",
        )
    return Config(
        tidied(path.name),
        (*resizes, _normalize(processor), *padding),
        Postprocess(single_resize=True),
        labels=() if prompted else _labels(first_file(path.parent, [NAMES_FILE])),
        bgr=processor.do_flip_channel_order,
        notes=notes,
        onnx="model.onnx",
        processor=name,
    )


def _class_name(content: dict[str, Any]) -> str:
    given = next((content[key] for key in _CLASS_KEYS if content.get(key)), None)
    if not given:
        raise ModelError(f"has no image_processor_type; {_PRESET_FIX}")
    name = re.sub("(ImageProcessor(Fast|Pil)?|FeatureExtractor|(Video)+Processor)$", "", str(given))
    if name not in _PROCESSORS and ("Detr" in name or name == "Yolos"):
        raise UnservedInstances(f"{quoted(given)} finds instances, and")
    if name not in _PROCESSORS:
        known = ", ".join(name for name in _PROCESSORS if name != "Image")
        raise ModelError(
            f"unknown processor {quoted(given)}; those of {known} are read. Or {_PRESET_FIX}"
        )
    return name


def _settings(name: str, content: dict[str, Any]) -> _Processor:
    values = _EVERY_CLASS | _PROCESSORS[name]
    given = {
        _RENAMED.get(key, key): value for key, value in content.items() if key not in _NO_EFFECT
    }
    if name in _PAD_ONLY_BATCHES:
        # Their fast processors write this, but it pads only to the largest photo of a batch.
        given.pop("do_pad", None)
    if name == "MobileViT" and not given.get("do_normalize"):
        # transformers 5 saves these for it, and does not use them.
        given = {k: v for k, v in given.items() if k not in ("image_mean", "image_std")}
    for key, value in given.items():
        # The fast processors write every class's keys, with the ones that they lack switched off.
        switched_off = value is None or (value is False and key in _Processor.model_fields)
        if key not in values and not switched_off:
            raise ModelError(
                f"unknown key {quoted(key)} for a {name} processor; {suggest(key, values)}"
            )
    for key in values.keys() & given.keys():
        if given[key] is not None or key == "size_divisor":
            values[key] = given[key]
    for key in values.keys() & {"size", "crop_size", "pad_size"}:
        size = values[key]
        if isinstance(size, list) and len(size) == 2:
            values[key] = {"height": size[0], "width": size[1]}
        elif isinstance(size, dict):
            values[key] = {side: length for side, length in size.items() if length is not None}
        elif key == "size" and name in _NUMBER_IS_SHORTEST_EDGE:
            values[key] = {"shortest_edge": size, "longest_edge": values.get("max_size")}
        elif size is not None:
            values[key] = {"height": size, "width": size}
    if not values["do_resize"]:
        values["size"] = values["size"] or {}
    unused = () if values.get("do_normalize") else ("image_mean", "image_std")
    return validated(_Processor, {k: v for k, v in values.items() if k not in unused})


def _sides(size: _Size | None, key: str) -> Size:
    if not (size and size.width and size.height):
        raise ModelError(f"{key} needs a height and a width")
    return Size(size.width, size.height)


def _resizes(given: _Processor, name: str) -> tuple[list[Transform], tuple[str, ...]]:
    """The resize, and a note if it is not the framework's own."""
    interp: Any = next(name for name, number in PILLOW_FILTERS.items() if number == given.resample)
    if name == "RfDetr":  # It resizes floats, with no antialiasing.
        if interp != "PILLOW_BILINEAR":
            raise ModelError("RF-DETR is served only with resample 2, which is bilinear")
        interp = "LINEAR"
    size = given.size
    divisor = multiple = None
    if given.size_divisor and name in _ROUND_UP_TO_DIVISOR:
        divisor = given.size_divisor
    if given.size_divisor and name == "Image":  # This class rounds down.
        multiple = given.size_divisor
    if given.do_center_crop:
        crop = _sides(given.crop_size, "crop_size")
        note = (
            f"the whole photo is resized to {crop}; transformers crops the centre and stretches "
            "that mask over the photo, which misplaces it"
        )
        whole = given.do_resize and (size.width, size.height) == crop
        return [transforms.Resize(target_size=crop, interp=interp)], () if whole else (note,)
    if not given.do_resize:
        return [], ()
    if size.longest_edge and not size.shortest_edge:
        return [longest_edge(size.longest_edge, interp)], ()
    if size.shortest_edge:
        resize = transforms.ResizeShortestEdge(
            shortest_edge=size.shortest_edge,
            longest_edge=size.longest_edge,
            size_divisor=divisor,
            multiple=multiple,
            round_short=None if name == "Image" else True,
            interp=interp,
        )
        return [resize], ()
    target = _sides(size, "size")
    unit = given.ensure_multiple_of
    if given.keep_aspect_ratio:
        return [transforms.ResizeLeast(target_size=target, multiple=unit, interp=interp)], ()
    target = Size(*(max(1, round(side / unit)) * unit for side in target))
    return [transforms.Resize(target_size=target, size_divisor=divisor, interp=interp)], ()


def longest_edge(side: int, interp: Any = "PILLOW_BILINEAR") -> Transform:
    """SAM's resize."""
    return transforms.Resize(
        target_size=Size(side, side), keep_ratio=True, round_half_up=True, interp=interp
    )


def _normalize(given: _Processor) -> Normalize:
    mean, std = (given.image_mean, given.image_std) if given.do_normalize else ((0.0,), (1.0,))
    factor = given.rescale_factor if given.do_rescale else 1
    if math.isclose(factor, 1 / 255):
        return validated(Normalize, {"mean": mean, "std": std})
    return in_pixel_units(*(np.divide(values, factor).tolist() for values in (mean, std)))


def _padding(given: _Processor) -> list[Transform]:
    if given.do_pad and given.size_divisor:
        return [
            transforms.PadTo(size_divisor=given.size_divisor, align="center", im_padding_value=(0,))
        ]
    if given.pad_size:
        return [
            transforms.PadTo(min_size=_sides(given.pad_size, "pad_size"), im_padding_value=(0,))
        ]
    return []


def _labels(path: Path | None) -> tuple[str, ...]:
    config = read_json(path) if path else {}
    architectures = config.get("architectures")
    for name in map(str, architectures if isinstance(architectures, list) else [architectures]):
        if name.endswith(_OTHER_TASKS):
            raise ModelError(f"config.json names {quoted(name)}, which is no segmentation model")
    try:
        return names_by_id(config.get("id2label") or ())
    except ModelError as error:
        raise ModelError(f"id2label in {NAMES_FILE}: {error}") from None
