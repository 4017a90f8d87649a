"""The metadata that QGIS Deepness reads from an ONNX file. Its values are JSON."""

import ast
import json
from typing import Any

from pydantic import Field

from segserve.configs.config import Config, Postprocess, Section, names_by_id, validated
from segserve.configs.serve import parse_serve
from segserve.errors import ModelError, quoted
from segserve.imaging.preprocess.transforms import Normalize, PerChannel, Side

_TYPES = ("Segmentor", "Detector", "Regressor", "Recognition", "Superresolution")
_LONGEST_VALUE = 1 << 20


class _Metadata(Section):
    class_names: Any = None
    names: Any = None
    standardization_mean: PerChannel | None = None
    standardization_std: PerChannel | None = None
    resolution: float | None = Field(None, gt=0)
    """This is in centimetres."""
    tiles_size: Side | None = None
    tiles_overlap: float | None = Field(None, ge=0, le=87.5)
    seg_thresh: float = 0
    seg_small_segment: float = 0


def wrote(metadata: dict[str, str]) -> bool:
    return metadata.get("model_type", "").strip('"') in _TYPES


def read(metadata: dict[str, str], source: str) -> Config:
    kind = metadata["model_type"].strip('"')
    if kind != "Segmentor":
        raise ModelError(f"this is a Deepness {kind}, which gives no mask; use a Segmentor")
    values = {key: _value(key, metadata[key]) for key in _Metadata.model_fields if key in metadata}
    given = validated(_Metadata, values)
    mean, std = given.standardization_mean, given.standardization_std
    both = {"mean": mean, "std": std} if mean and std else {"mean": 0, "std": 1}
    names = given.class_names or given.names or ()
    if isinstance(names, list) and isinstance(names[0], dict):
        names = names[0]  # A model with several outputs names each, and the first is served.
    labels = names_by_id(names)
    median = int(given.seg_small_segment // 2) * 2 + 1
    steps = {
        "least_output": max(0, given.seg_thresh) or None,
        "median": median if median > 1 else None,
    }
    return Config(
        source,
        (validated(Normalize, both),),
        validated(Postprocess, steps),
        labels,
        # Deepness picks one class for each pixel, even where each class has a sigmoid of its own.
        scores="logits" if len(labels) > 2 else None,
        serve=parse_serve(_serve(given)).model_dump(exclude_defaults=True),
    )


def _serve(given: _Metadata) -> dict[str, Any]:
    tile, overlap = given.tiles_size, given.tiles_overlap
    return {
        "range": "raw",  # Deepness divides by 255, whatever the depth.
        "resolution": given.resolution / 100 if given.resolution else None,
        "tile": tile,
        "stride": tile - int(tile * overlap / 100) if tile and overlap is not None else None,
    }


def _value(key: str, text: str) -> Any:
    # Deepness also takes class names as a Python literal.
    for parse in (json.loads, ast.literal_eval):
        try:
            return parse(text[:_LONGEST_VALUE].strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
    raise ModelError(f"{key} is {quoted(text)}, which is not JSON; write it with json.dumps")
