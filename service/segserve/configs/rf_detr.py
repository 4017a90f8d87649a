"""The metadata that RF-DETR writes into an ONNX file, as one JSON value."""

import json
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat

from segserve.configs.config import Config, Postprocess, in_pixel_units, validated
from segserve.errors import ModelError, quoted
from segserve.geometry import Size
from segserve.imaging.preprocess.transforms import PerChannel, Resize, Side
from segserve.runtime.graph import files

_KEY = "rfdetr_inference"


class _Metadata(BaseModel):
    """Its other keys describe the network and its training."""

    schema_version: Literal[1] = 1
    task: str
    input_shape: tuple[int, int, Side, Side]
    means: PerChannel
    stds: PerChannel
    pixel_scale: PositiveFloat = 1 / 255
    channel_order: Literal["RGB"] = "RGB"
    resize_interpolation: Literal["bilinear"] = "bilinear"
    resize_antialias: bool = False
    selection_policy: Literal["all_logits"] = "all_logits"
    box_format: Literal["cxcywh_normalized"] = "cxcywh_normalized"
    class_id_to_name: dict[int, str] = {}
    num_select: int = Field(ge=1)


def wrote(metadata: dict[str, str]) -> bool:
    return _KEY in metadata


def refuse_bare_export(path: Path) -> None:
    """Before 1.13, rfdetr wrote nothing of a model's resizing or classes, and checkpoints differ."""
    _, outputs = files.interface(path)
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in outputs}
    # MMDeploy's outputs have these names too, but with one label for each box.
    if ranks.get("dets") == 3 and ranks.get("labels") == 3:
        raise ModelError(
            f"{path.name} is an RF-DETR export without the metadata that gives its preprocessing "
            "and classes; export a model such as RFDETRSegNano again, with rfdetr 1.13 or later"
        )


def read(metadata: dict[str, str], source: str) -> Config:
    try:
        given = validated(_Metadata, json.loads(metadata[_KEY]), _KEY)
    except (ValueError, RecursionError):
        raise ModelError(f"{_KEY} is not JSON; export it again") from None
    if given.task != "segment":
        raise ModelError(
            f"this is an RF-DETR model for the task {quoted(given.task)}, which gives no masks; export "
            "one such as RFDETRSegNano"
        )
    size = Size(*given.input_shape[:1:-1])
    steps = (
        Resize(target_size=size, interp="PILLOW_BILINEAR" if given.resize_antialias else "LINEAR"),
        in_pixel_units(
            *(np.divide(values, given.pixel_scale).tolist() for values in (given.means, given.stds))
        ),
    )
    names = given.class_id_to_name  # COCO's ids have gaps.
    labels = tuple(names.get(i, str(i)) for i in range(min(max(names, default=-1) + 1, 65_535)))
    return Config(
        source, steps, Postprocess(family="rf_detr", most_instances=given.num_select), labels
    )
