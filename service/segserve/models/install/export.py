"""A copy of a model folder with another head or tail."""

from pathlib import Path
from typing import Any

from segserve.context import RequestContext
from segserve.imaging.classes import Kind
from segserve.imaging.preprocess.preprocessor import Affine, Preprocessor
from segserve.imaging.preprocess.transforms import Normalize, Transform
from segserve.models.configs.deploy import write_deploy
from segserve.models.install import staging
from segserve.models.manifest import about, read_manifest, write_serve
from segserve.models.model import examine
from segserve.runtime.graph import rewrite
from segserve.runtime.graph.rewrite import OutputOp, Shape
from segserve.scheduling.scheduler import Scheduler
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
    staging.refuse_existing(target, "choose a new or empty folder")
    manifest, scheduler = read_manifest(*source), Scheduler.of_process(settings)
    with (
        staging.staged(target, settings, scheduler) as folder,
        RequestContext(scheduler) as context,
    ):
        analysis, preprocessor = examine(manifest, source[1], settings, context, cut_resize=False)
        op, kind = op or rewrite.default_op(analysis), analysis.output.kind
        with about(source[1]):
            spec = rewrite.write(
                analysis, op, shape, preprocessor.normalize, fold, folder / "model.onnx"
            )
        del analysis  # The copy is loaded next, and the source's weights must be gone by then.
        facts = {
            "input_shape": [side or -1 for side in spec.shape],
            "output_op": "argmax" if "argmax" in op else op,
            "output_dtype": "int32" if "argmax" in op else "float32",
        }
        write_deploy(
            folder,
            _without_normalize(preprocessor) if spec.takes_pixels else preprocessor.steps,
            facts,
        )
        scores = {Kind.MULTILABEL: "multilabel", Kind.PROBABILITY: "probabilities"}.get(kind)
        if op == "none" and manifest.serve.scores == "logits":
            scores = "logits"
        write_serve(
            folder, manifest.serve.model_copy(update={"graph_output": None, "scores": scores})
        )
        staging.copy_credits(source[0], folder)
    return facts


def _without_normalize(preprocessor: Preprocessor) -> list[Transform]:
    """The steps that remain for the host, with padding in pixel units."""
    steps = []
    for index, step in enumerate(preprocessor.steps):
        before = preprocessor.steps[:index]
        if (fill := getattr(step, "im_padding_value", None)) and Normalize in map(type, before):
            in_pixels = Affine.of(before, preprocessor.channels).to_pixels(fill)
            step = step.model_copy(update={"im_padding_value": in_pixels})
        steps.append(step)
    return [step for step in steps if not isinstance(step, Normalize)]
