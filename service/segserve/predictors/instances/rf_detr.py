"""RF-DETR, as rfdetr or transformers exports it. Each query has a box, class scores and a mask."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, PositiveFloat

from segserve.configs.config import Config, Postprocess, Section, in_pixel_units, validated
from segserve.configs.manifest import Manifest
from segserve.errors import ModelError, quoted
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.transforms import PerChannel, Resize, Side
from segserve.predictors.instances.family import (
    Criteria,
    Decoding,
    Family,
    FamilyGraph,
    RunTrial,
    best_pairs,
    check_shapes,
    exact_sigmoid,
    ranks,
)
from segserve.predictors.instances.frame import Frame, box_of, positive, size_of
from segserve.results.instances import Instance
from segserve.runtime.graph import files
from segserve.runtime.graph.editor import ending_at
from segserve.runtime.graph.lookup import Graph, output_names
from segserve.work import Work

_NAME = "rf_detr"
_KEY = "rfdetr_inference"  # rfdetr writes its metadata as one JSON value, under this key.
_TRANSFORMERS_OUTPUTS = ("pred_boxes", "logits", "pred_masks")


class _Keys(Section):
    most_instances: int | None = Field(None, ge=1)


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


def _refuse_bare_export(path: Path) -> None:
    """Before 1.13, rfdetr wrote nothing of a model's resizing or classes, and checkpoints differ."""
    _, outputs = files.interface(path)
    rank_of = {value.name: len(value.type.tensor_type.shape.dim) for value in outputs}
    # MMDeploy's outputs have these names too, but with one label for each box.
    if rank_of.get("dets") == 3 and rank_of.get("labels") == 3:
        raise ModelError(
            f"{path.name} is an RF-DETR export without the metadata that gives its preprocessing "
            "and classes; export a model such as RFDETRSegNano again, with rfdetr 1.13 or later"
        )


def _read_metadata(metadata: dict[str, str], source: str) -> Config | None:
    if _KEY not in metadata:
        return None
    try:
        given = validated(_Metadata, json.loads(metadata[_KEY]), _KEY)
    except (ValueError, RecursionError):
        raise ModelError(f"{_KEY} is not JSON; export it again") from None
    if given.task != "segment":
        raise ModelError(
            f"this is an RF-DETR model for the task {quoted(given.task)}, which gives no masks; export "
            "one such as RFDETRSegNano"
        )
    _, _, height, width = given.input_shape
    mean = np.divide(given.means, given.pixel_scale).tolist()
    std = np.divide(given.stds, given.pixel_scale).tolist()
    steps = (
        Resize(
            target_size=Size(width, height),
            interp="PILLOW_BILINEAR" if given.resize_antialias else "LINEAR",
        ),
        in_pixel_units(mean, std),
    )
    names = given.class_id_to_name  # COCO's ids have gaps.
    labels = tuple(names.get(i, str(i)) for i in range(min(max(names, default=-1) + 1, 65_535)))
    postprocess = Postprocess(family=_NAME).with_keys(most_instances=given.num_select)
    return Config(source, steps, postprocess, labels)


def _read_processor(config: Config) -> Config | None:
    if config.processor != "RfDetr":
        return None
    return replace(config, postprocess=config.postprocess.with_keys(family=_NAME))


def _load(manifest: Manifest, model: Graph, run_trial: RunTrial) -> FamilyGraph:
    # transformers gives the classes before the boxes, and may add other outputs.
    if set(_TRANSFORMERS_OUTPUTS) <= set(output_names(model)):
        model = ending_at(model, _TRANSFORMERS_OUTPUTS)
    graph, shapes = run_trial(model)
    check_shapes(ranks(shapes) == [3, 3, 4] and shapes[0][2] == 4, shapes, "RF-DETR")
    query_count = shapes[0][1]
    count = shapes[1][2]
    labels = manifest.labels
    # Its head has a class more than it has names, and its names may be those of a larger set.
    if not manifest.serve.labels or len(labels) == count - 1:
        labels = (*labels, *map(str, range(len(labels), count)))[:count]
    most = manifest.config.postprocess.family_keys(_Keys).most_instances or query_count
    return FamilyGraph(graph, Decoding(partial(_detections, most)), count, labels)


def _detections(
    count: int, outputs: list[Array], frame: Frame, criteria: Criteria, work: Work
) -> Iterator[Instance]:
    """Boxes are a centre and a size from 0 to 1. Masks cover the whole input, and are not cut to them."""
    boxes, logits, masks = (output[0] for output in outputs)
    tables = frame.tables(size_of(masks))
    for query, class_id, score in best_pairs(exact_sigmoid(logits), count, criteria):
        centre, half = boxes[query, :2], np.maximum(boxes[query, 2:], 0) / 2
        corners = frame.to_photo(np.array([centre - half, centre + half]) * frame.fed)
        yield Instance(
            class_id, score, positive(masks[query], tables), box_of(np.clip(corners, 0, frame.size))
        )


FAMILY = Family(
    title="RF-DETR",
    names=(_NAME,),
    keys=_Keys,
    load=_load,
    read_metadata=_read_metadata,
    recognise_graph=_refuse_bare_export,
    read_processor=_read_processor,
)
