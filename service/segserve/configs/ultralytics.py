"""The metadata that Ultralytics writes into an ONNX file. Its values are Python literals."""

import ast
from dataclasses import replace
from typing import Any

from segserve.configs.config import Config, Postprocess, Section, names_by_id, validated
from segserve.errors import ModelError, quoted
from segserve.geometry import Size
from segserve.imaging.preprocess.transforms import Normalize, PadTo, ResizeToFit, Side, Sides

_SIGNS = ({"task", "imgsz", "stride"}, {"stride", "names"})
_GREY = (114,)
_LONGEST_VALUE = 1 << 20


class Metadata(Section):
    """The values that are read, whatever the task."""

    imgsz: Sides
    stride: Side = 32
    names: Any = ()
    end2end: bool = False
    args: dict[str, Any] = {}  # noqa: RUF012


def wrote(metadata: dict[str, str]) -> bool:
    return metadata.get("author") == "Ultralytics" or any(
        keys <= metadata.keys() for keys in _SIGNS
    )


def takes_bgra(metadata: dict[str, str]) -> bool:
    """Ultralytics reads images by OpenCV, and turns BGR into RGB only for exactly three channels."""
    return wrote(metadata) and metadata.get("channels", "").strip() == "4"


def serve_defaults(metadata: dict[str, str]) -> dict[str, Any]:
    return {"bands": (3, 2, 1, 4)} if takes_bgra(metadata) else {}


def read(metadata: dict[str, str], source: str) -> Config:
    """The config of a semantic model. A task that no instance family has taken is refused."""
    task = metadata.get("task")
    if not task:
        raise ModelError("this is a YOLOv5 export, which is not served; use YOLOv8 or later")
    if task != "semantic":
        raise ModelError(
            f"this is an Ultralytics model for the task {quoted(task)}, which gives no masks; export "
            "a segmentation model, such as yolo26n-seg or yolo26n-sem"
        )
    config = letterboxed(parse(metadata), source)
    if len(config.labels) == 1:
        return replace(config, postprocess=Postprocess(threshold=0.5))
    return config


def parse(metadata: dict[str, str]) -> Metadata:
    values = {key: _literal(key, metadata[key]) for key in Metadata.model_fields if key in metadata}
    return validated(Metadata, values)


def letterboxed(given: Metadata, source: str) -> Config:
    """The preprocessing and the labels, which are the same for every task."""
    size = Size(*given.imgsz.shape)
    # A dynamic graph is padded only to the next multiple of its stride, as the .pt model is.
    canvas: dict[str, Any] = (
        {"size_divisor": given.stride} if given.args.get("dynamic") else {"min_size": size}
    )
    steps = (
        ResizeToFit(target_size=size, on_bytes=True),
        PadTo(**canvas, align="center", im_padding_value=_GREY),
        Normalize(mean=(0,), std=(1,)),
    )
    return Config(source, steps, labels=names_by_id(given.names))


def _literal(key: str, text: str) -> Any:
    try:
        return ast.literal_eval(text[:_LONGEST_VALUE].strip())
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ModelError(
            f"{key} is {quoted(text)}, which is not plain data; export it again"
        ) from None
