"""A copy of a model folder with another head or tail."""

from pathlib import Path
from typing import Any

from segserve.imaging.legend import Kind
from segserve.imaging.recipe import Affine, Recipe
from segserve.imaging.transforms import Normalize, Step
from segserve.models import install
from segserve.models.deploy import write_deploy
from segserve.models.manifest import about, read_manifest, write_serve
from segserve.models.model import examine
from segserve.runtime import rewrite
from segserve.runtime.rewrite import OutputOp, Shape
from segserve.settings import Settings


def export(
    source: tuple[Path, str],
    target: Path,
    op: OutputOp | None,
    shape: Shape | None,
    fold: bool,
    settings: Settings,
) -> dict[str, Any]:
    """Returns what the new deploy.yaml says of the graph."""
    install.refuse_existing(target, "choose a new or empty folder")
    manifest = read_manifest(*source)
    analysis, recipe = examine(manifest, source[1], cut_resize=False)
    op, kind = op or rewrite.default_op(analysis), analysis.reader.kind
    with install.staged(target, settings) as folder:
        with about(source[1]):
            port = rewrite.write(analysis, op, shape, recipe.normalize, fold, folder / "model.onnx")
        facts = {
            "input_shape": [side or -1 for side in port.shape],
            "output_op": "argmax" if "argmax" in op else op,
            "output_dtype": "int32" if "argmax" in op else "float32",
        }
        write_deploy(
            folder, _without_normalize(recipe) if port.takes_pixels else recipe.steps, facts
        )
        scores = {Kind.MULTILABEL: "multilabel", Kind.PROBABILITY: "probabilities"}.get(kind)
        if op == "none" and manifest.serve.scores == "logits":
            scores = "logits"
        write_serve(
            folder, manifest.serve.model_copy(update={"graph_output": None, "scores": scores})
        )
        install.copy_credits(source[0], folder)
    return facts


def _without_normalize(recipe: Recipe) -> list[Step]:
    """The steps that remain for the host, with padding in pixel units."""
    steps = []
    for index, step in enumerate(recipe.steps):
        before = recipe.steps[:index]
        if (fill := getattr(step, "im_padding_value", None)) and Normalize in map(type, before):
            in_pixels = Affine.of(before, recipe.channels).to_pixels(fill)
            step = step.model_copy(update={"im_padding_value": in_pixels})
        steps.append(step)
    return [step for step in steps if not isinstance(step, Normalize)]
