"""Loading a semantic model."""

from dataclasses import replace

from segserve.configs.config import Postprocess
from segserve.configs.manifest import Manifest
from segserve.context import RequestContext
from segserve.errors import ModelError
from segserve.geometry import Margins, Size
from segserve.imaging.arrays import sigmoid
from segserve.imaging.classes import Class
from segserve.imaging.preprocess.geometry_ops import Stretch
from segserve.imaging.preprocess.preprocessor import Preprocessor
from segserve.imaging.preprocess.transforms import AddMultiLabelAuxiliaryCategory
from segserve.predictors import loading
from segserve.predictors.instances.families import with_class_scores
from segserve.predictors.recurrent.network import is_recurrent
from segserve.predictors.semantic.graph.output_spec import Kind, OutputSpec
from segserve.predictors.semantic.graph.semantic_graph import (
    OutputHints,
    SemanticGraph,
    try_semantic_graph,
    with_folded_normalize,
)
from segserve.predictors.semantic.predictor import SemanticPredictor
from segserve.runtime import footprint
from segserve.runtime.footprint import DeviceLimits
from segserve.runtime.image_network import ExpectedInputs, ImageNetwork
from segserve.runtime.providers import ProviderConfig
from segserve.settings import Settings


def try_folder(
    manifest: Manifest, settings: Settings, context: RequestContext, cut_resize: bool = True
) -> tuple[SemanticGraph, Preprocessor]:
    """Read a folder's graph, run its trials, and fit the folder's transforms to it."""
    if manifest.task != "semantic":
        raise ModelError(
            f"this works only on semantic models, and this one is for the task {manifest.task}"
        )
    if is_recurrent(manifest.onnx):
        raise ModelError("this does not work on a recurrent matting model; serve it as it is")
    serve = manifest.serve
    postprocess = manifest.config.postprocess
    hints = loading.hints_of(manifest, settings)
    stated = OutputHints(
        name=serve.graph_output,
        scores=manifest.scores,
        classes=len(manifest.labels) or None,
        threshold=postprocess.threshold,
        margins=Margins(*serve.output_margins) if serve.output_margins else None,
    )
    model, trials = loading.open_graph(manifest.onnx, settings, context)
    model = with_class_scores(manifest, model)
    whole_output = postprocess.min_max or postprocess.least_output
    graph = try_semantic_graph(model, hints, trials, stated, cut_resize and not whole_output)
    if postprocess.min_max and (graph.channels > 1 or graph.output.kind is Kind.LABELS):
        raise ModelError(
            "min_max, which the background removers' presets set, needs one channel of scores, "
            "and this graph gives classes; use another preset"
        )
    return graph, loading.fitted_input(manifest, graph.input).preprocessor


def load(
    manifest: Manifest,
    name: str,
    settings: Settings,
    target: ProviderConfig,
    context: RequestContext,
) -> loading.Loaded:
    graph, preprocessor = try_folder(manifest, settings, context)
    serve = manifest.serve
    postprocess = manifest.config.postprocess
    labels = manifest.labels
    if len(labels) == 1 and graph.output.classes == 2:  # The one name is the foreground's.
        labels = ("background", *labels)
    classes = loading.classes_of(manifest, graph.output.classes, labels)
    graph = replace(graph, output=_postprocessed(graph, postprocess))
    limit = settings.max_network_megapixels * 1e6
    usual = serve.tile or preprocessor.usual_size
    if usual and usual.pixels > limit and not serve.tile:
        graph = _noted(
            graph,
            f"its input of {usual} is over max_network_megapixels, so only tiled requests can run",
        )
        usual = None
    if usual:
        usual = graph.input.fed(usual)
    if settings.optimize:
        graph = loading.optimized(graph, usual, target)
    if settings.preprocess == "graph":
        graph = _normalizing_in_graph(graph, preprocessor, bool(serve.range))
    image_input = loading.fitted_input(manifest, graph.input)
    rule = graph.input.sizes._replace(preferred=serve.pad_to)
    spec = replace(graph.input, sizes=rule)
    graph = replace(graph, input=spec)
    image_input = replace(image_input, spec=spec)
    sizes = [spec.fitted(rule.padded(usual))] if usual else serve.pad_to
    stretches = (op for op in preprocessor.ops(Size(641, 481)) if isinstance(op, Stretch))
    needs_scores = postprocess.min_max or manifest.config.serves_several_tasks
    expected = ExpectedInputs(
        preprocessor.normalize,
        [size for size in sizes if size.pixels <= limit],
        loading.largest_input(spec, settings),
        keeps_bytes=all(op.on_bytes for op in stretches)
        and not (serve.range or serve.resolution or preprocessor.whole_image_step),
        size_advice="use tile with such a size; in the model's folder, pad_to in serve.yaml or a "
        "Resize in deploy.yaml does so for every request",
        argmax_over=graph.channels if _has_argmax(graph) and not needs_scores else 0,
    )
    predictor = SemanticPredictor(
        name=name,
        classes=classes,
        has_background=_has_background(classes, graph.output.kind, preprocessor),
        input=image_input,
        network=ImageNetwork(graph, footprint.measure(graph), target, expected),
        ambiguity=manifest.ambiguity or graph.ambiguity,
        output=graph.output,
        device=DeviceLimits.of(target),
        tile=serve.tile,
        stride=serve.stride,
        resolution=serve.resolution,
        reduces_jpegs=serve.jpeg_decode == "reduced",
        single_resize=postprocess.single_resize,
        min_max=postprocess.min_max,
        median=postprocess.median,
    )
    return predictor, graph.describe()


def _noted(graph: SemanticGraph, note: str) -> SemanticGraph:
    return replace(graph, notes=(*graph.notes, note))


def _normalizing_in_graph(
    graph: SemanticGraph, preprocessor: Preprocessor, has_range: bool
) -> SemanticGraph:
    if has_range or preprocessor.standardizes:
        return _noted(
            graph, "normalising on the host, since the graph would round the samples to 8 bits"
        )
    try:
        return with_folded_normalize(graph, preprocessor.normalize)
    except ModelError as error:
        return _noted(
            graph, f"normalising on the host, since doing it in the graph failed: {error}"
        )


def _has_argmax(graph: SemanticGraph) -> bool:
    """Whether the labels are a plain argmax of the output, which a device can then compute."""
    output = graph.output
    rule = graph.input.sizes
    competing = output.kind.has_winner or (
        output.kind is Kind.BINARY_LOGIT and output.threshold == 0.5
    )
    plain = output.layout == "NCHW" and not (output.alignment or output.convert)
    return competing and plain and 1 < graph.channels <= 256 and rule.pixel_for_pixel


def _has_background(classes: tuple[Class, ...], kind: Kind, preprocessor: Preprocessor) -> bool:
    if loading.is_background(classes[0].name):
        return True
    if kind is Kind.MULTILABEL:
        return AddMultiLabelAuxiliaryCategory in map(type, preprocessor.steps)
    return len(classes) == 2 or classes[0].name == "0"


def _postprocessed(graph: SemanticGraph, postprocess: Postprocess) -> OutputSpec:
    output = graph.output
    if postprocess.least_output and not graph.tail.decides:
        single = graph.channels == 1
        output = output.with_least_output(postprocess.least_output, graph.tail.activation, single)
    if postprocess.min_max and output.kind is Kind.BINARY_LOGIT:
        output = replace(output, kind=Kind.PROBABILITY, convert=sigmoid)
    return replace(output, threshold=postprocess.threshold or output.threshold)
