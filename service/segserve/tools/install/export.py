"""A copy of a model folder with another head or tail."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from segserve.configs import serve
from segserve.configs.manifest import Manifest, about
from segserve.context import RequestContext
from segserve.errors import ModelError, SetupError
from segserve.imaging.preprocess.preprocessor import Affine, Preprocessor
from segserve.imaging.preprocess.transforms import Normalize, Transform
from segserve.models.versions import Location
from segserve.predictors.loading import optimized
from segserve.predictors.semantic.graph import export as graph_export
from segserve.predictors.semantic.graph.export import InputShape, OutputOp
from segserve.predictors.semantic.graph.semantic_graph import SemanticGraph
from segserve.predictors.semantic.load import try_folder
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.tools.install import staging


@dataclass(frozen=True)
class Changes:
    """How a copy differs from its source."""

    op: OutputOp | Literal["keep"] | None = None
    """None is PaddleSeg's default, and "keep" gives scores wherever the source has any."""
    shape: InputShape | None = None
    fold_normalize: bool = False
    optimize: bool = False


def export(
    source: Location, target: Path, changes: Changes, settings: Settings
) -> dict[str, object]:
    """Write the copy to a new folder, and return what its deploy.yaml says of the graph."""
    staging.refuse_existing(target, "choose a new or empty folder")
    scheduler = Scheduler.of_process(settings)
    with staging.staged(target, settings, scheduler) as folder:
        return write_copy(source, folder, changes, settings, scheduler)


def write_copy(
    source: Location, folder: Path, changes: Changes, settings: Settings, scheduler: Scheduler
) -> dict[str, object]:
    manifest, name = source.manifest(), source.name
    with RequestContext(scheduler) as context:
        with about(name):
            graph, preprocessor = try_folder(manifest, settings, context, cut_resize=False)
        op = _output_op(changes.op, graph, manifest)
        with about(name):
            ambiguity = manifest.ambiguity or graph.ambiguity
            if ambiguity:
                raise ModelError(ambiguity)
            # The rewrites build sizes into a fixed graph, so its new shape must come first.
            body = graph_export.reshaped(graph, changes.shape) if changes.shape else graph
            if changes.optimize:
                body = optimized(body, preprocessor.usual_size, target=None)
            if changes.fold_normalize and preprocessor.standardizes:
                raise ModelError("Standardize depends on the image; leave --fold-normalize out")
            if changes.fold_normalize and manifest.serve.range:
                raise ModelError(
                    "this model has a range, so it takes deeper samples than bytes; leave "
                    "--fold-normalize out"
                )
            normalize = preprocessor.normalize
            onnx = folder / "model.onnx"
            spec = graph_export.write(graph, body, op, normalize, changes.fold_normalize, onnx)
    facts: dict[str, object] = {
        "input_shape": [side or -1 for side in spec.shape],
        "output_op": "argmax" if "argmax" in op else op,
        "output_dtype": "int32" if "argmax" in op else "float32",
    }
    # Without its activation, the copy might no longer show what its scores are.
    scores = graph_export.scores_of_copy(graph)
    if not scores and op == "none" and (manifest.scores == "logits" or graph.channels == 1):
        scores = "logits"
    config = replace(
        manifest.config,
        steps=tuple(_without_normalize(preprocessor)) if spec.takes_pixels else preprocessor.steps,
        postprocess=manifest.config.postprocess.without_family(),
        scores=scores,
    )
    settings_of_copy = manifest.serve.model_copy(update={"graph_output": None, "scores": None})
    if settings_of_copy != manifest.serve:
        # As a version of its source, a copy with no file of its own would get those keys again.
        (folder / serve.FILES[0]).write_text("{}\n")
    Manifest(folder / "model.onnx", config, settings_of_copy).write(folder, facts)
    staging.copy_credits(source.folder, folder)
    if body.rewrites:
        return facts | {"rewrites": "; ".join(body.rewrites)}
    return facts


def _output_op(
    wanted: OutputOp | Literal["keep"] | None, graph: SemanticGraph, manifest: Manifest
) -> OutputOp:
    postprocess = manifest.config.postprocess
    # An ArgMax or a Softmax in the graph would come before these steps, and change their result.
    decided_later = postprocess.min_max or postprocess.threshold or postprocess.least_output
    needs_scores = decided_later or graph_export.scores_of_copy(graph) == "weights"
    if needs_scores and wanted not in (None, "keep", "none"):
        raise SetupError(f"--output-op {wanted} would change this model's mask; use none")
    if wanted == "keep" or needs_scores:
        return "none" if graph.output.has_scores else "argmax"
    return wanted or graph_export.default_op(graph)


def _without_normalize(preprocessor: Preprocessor) -> list[Transform]:
    """The steps that remain for the host, with padding in pixel units."""
    steps = []
    for index, step in enumerate(preprocessor.steps):
        before = preprocessor.steps[:index]
        fill = getattr(step, "im_padding_value", None)
        if fill and Normalize in map(type, before):
            in_pixels = Affine.of(before, preprocessor.channels).to_pixels(fill)
            step = step.model_copy(update={"im_padding_value": in_pixels})
        steps.append(step)
    return [step for step in steps if not isinstance(step, Normalize)]
