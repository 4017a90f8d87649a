"""The table of instance families, and the questions that are put to each of its rows."""

from dataclasses import replace
from pathlib import Path

from segserve.configs.config import Config, Postprocess
from segserve.configs.manifest import Manifest
from segserve.errors import ModelError, quoted, suggest
from segserve.predictors.instances import mask_former, mask_rcnn, rf_detr, yolo
from segserve.predictors.instances.family import Family
from segserve.runtime.graph.lookup import Graph

FAMILIES = [
    yolo.FAMILY,
    mask_rcnn.FAMILY,
    mask_former.FAMILY,
    rf_detr.FAMILY,
]


def family_of(config: Config) -> Family | None:
    """The family that a config names. One that has no name is known by its keys."""
    postprocess = config.postprocess
    given = postprocess.model_dump(exclude_none=True).keys()
    for family in FAMILIES:
        if postprocess.family in family.names:
            return family
        if not family.names and given & family.keys.model_fields.keys():
            return family
    return None


def read_metadata(metadata: dict[str, str], source: str) -> Config | None:
    for family in FAMILIES:
        config = family.read_metadata(metadata, source) if family.read_metadata else None
        if config:
            return complete(config)
    return None


def recognise_graph(path: Path) -> Config | None:
    for family in FAMILIES:
        config = family.recognise_graph(path) if family.recognise_graph else None
        if config:
            return complete(config)
    return None


def complete(config: Config, other_names: tuple[str, ...] = ()) -> Config:
    """A config with what its family adds to it. `other_names` are valid families of other tasks."""
    for row in FAMILIES:
        if row.read_processor:
            config = row.read_processor(config) or config
    family = family_of(config)
    _check_keys(config.postprocess, family)
    if family:
        return replace(config, task_doubt=family.task_doubt)
    name = config.postprocess.family
    if name is not None and name not in other_names:
        known = [known for row in FAMILIES for known in row.names]
        raise ModelError(f"unknown family {quoted(name)}; {suggest(name, [*known, *other_names])}")
    return config


def _check_keys(postprocess: Postprocess, family: Family | None) -> None:
    known = list(Postprocess.model_fields)
    if family:
        postprocess.family_keys(family.keys)
        known += family.keys.model_fields
    # Any family's key may be left empty.
    of_any = [key for row in FAMILIES for key in row.keys.model_fields]
    for key, value in postprocess.model_dump().items():
        is_left_empty = value is None and key in of_any
        if key not in known and not is_left_empty:
            raise ModelError(f"unknown key {quoted(key)} in postprocess; {suggest(key, known)}")


def with_class_scores(manifest: Manifest, model: Graph) -> Graph:
    """A semantic model's graph, edited to give a score for each class if it is a family's."""
    family = family_of(manifest.config)
    if family and family.class_scores:
        return family.class_scores(manifest, model)
    return model


def served() -> str:
    """The clause with which an unknown instance model is refused."""
    *others, last = (family.title for family in FAMILIES)
    return f"the only instance models that are served are those of {', '.join(others)} and {last}"
