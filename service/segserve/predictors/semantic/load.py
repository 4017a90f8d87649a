"""Loading a semantic model."""

from dataclasses import replace

from segserve.configs.config import Postprocess
from segserve.configs.manifest import Manifest
from segserve.context import RequestContext
from segserve.errors import ModelError
from segserve.geometry import Margins, Size
from segserve.imaging.arrays import sigmoid
from segserve.imaging.classes import Class, Kind
from segserve.imaging.preprocess.geometry_ops import Stretch
from segserve.imaging.preprocess.preprocessor import Preprocessor
from segserve.imaging.preprocess.transforms import AddMultiLabelAuxiliaryCategory
from segserve.predictors import loading
from segserve.predictors.instances import mask_former
from segserve.predictors.semantic.graph.analysis import (
    Analysis,
    OutputHints,
    analyse,
    with_folded_normalize,
)
from segserve.predictors.semantic.graph.output_spec import OutputSpec
from segserve.predictors.semantic.predictor import SemanticPredictor
from segserve.runtime import footprint
from segserve.runtime.device_limits import DeviceLimits
from segserve.runtime.image_network import ExpectedInputs, ImageNetwork
from segserve.runtime.providers import ProviderConfig
from segserve.settings import Settings


def examine(
    manifest: Manifest, settings: Settings, context: RequestContext, cut_resize: bool = True
) -> tuple[Analysis, Preprocessor]:
    """Read a folder's graph, and fit its transforms to it."""
    if manifest.task != "semantic":
        raise ModelError(
            f"this works only on semantic models, and this one is for the task {manifest.task}"
        )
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
    graph, trials = loading.open_graph(manifest.onnx, settings, context)
    if postprocess.mask_queries:
        graph = mask_former.class_scores(graph, postprocess.mask_queries.size)
    whole_output = postprocess.min_max or postprocess.least_output
    analysis = analyse(graph, hints, trials, stated, cut_resize and not whole_output)
    if postprocess.min_max and (analysis.channels > 1 or analysis.output.kind is Kind.LABELS):
        raise ModelError(
            "min_max, which the background removers' presets set, needs one channel of scores, "
            "and this graph gives classes; use another preset"
        )
    return analysis, loading.fitted_input(manifest, analysis.input).preprocessor


def load(
    manifest: Manifest,
    name: str,
    settings: Settings,
    target: ProviderConfig,
    context: RequestContext,
) -> loading.Loaded:
    analysis, preprocessor = examine(manifest, settings, context)
    serve, postprocess = manifest.serve, manifest.config.postprocess
    labels, count = manifest.labels, analysis.output.classes
    classes = loading.classes_of(
        manifest, count, ("background", *labels) if (len(labels), count) == (1, 2) else labels
    )
    analysis = replace(analysis, output=_postprocessed(analysis, postprocess))
    limit, usual = settings.max_network_megapixels * 1e6, serve.tile or preprocessor.usual_size
    if usual and usual.pixels > limit and not serve.tile:
        analysis = _noted(
            analysis,
            f"its input of {usual} is over max_network_megapixels, so only tiled requests can run",
        )
        usual = None
    usual = usual and analysis.input.fed(usual)
    if settings.optimize:
        analysis = loading.optimized(analysis, usual, target)
    if settings.preprocess == "graph":
        analysis = _normalizing_in_graph(analysis, preprocessor, bool(serve.range))
    image_input = loading.fitted_input(manifest, analysis.input)
    rule = analysis.input.sizes._replace(preferred=serve.pad_to)
    spec = replace(analysis.input, sizes=rule)
    analysis, image_input = replace(analysis, input=spec), replace(image_input, spec=spec)
    sizes = [spec.fitted(rule.padded(usual))] if usual else serve.pad_to
    stretches = (op for op in preprocessor.ops(Size(641, 481)) if isinstance(op, Stretch))
    needs_scores = postprocess.min_max or postprocess.mask_queries
    usage = ExpectedInputs(
        preprocessor.normalize,
        [size for size in sizes if size.pixels <= limit],
        loading.largest_input(spec, settings),
        keeps_bytes=all(op.on_bytes for op in stretches)
        and not (serve.range or serve.resolution or preprocessor.whole_image_step),
        size_advice="use tile with such a size; in the model's folder, pad_to in serve.yaml or a "
        "Resize in deploy.yaml does so for every request",
        argmax_over=analysis.channels if _has_argmax(analysis) and not needs_scores else 0,
    )
    predictor = SemanticPredictor(
        name=name,
        classes=classes,
        has_background=_has_background(classes, analysis.output.kind, preprocessor),
        input=image_input,
        network=ImageNetwork(analysis, footprint.measure(analysis), target, usage),
        ambiguity=manifest.ambiguity or analysis.ambiguity,
        output=analysis.output,
        device=DeviceLimits.of(target),
        tile=serve.tile,
        stride=serve.stride,
        resolution=serve.resolution,
        reduces_jpegs=serve.jpeg_decode == "reduced",
        single_resize=postprocess.single_resize,
        min_max=postprocess.min_max,
        median=postprocess.median,
    )
    return predictor, analysis.describe()


def _noted(analysis: Analysis, note: str) -> Analysis:
    return replace(analysis, notes=(*analysis.notes, note))


def _normalizing_in_graph(
    analysis: Analysis, preprocessor: Preprocessor, has_range: bool
) -> Analysis:
    if has_range or preprocessor.standardizes:
        return _noted(
            analysis, "normalising on the host, since the graph would round the samples to 8 bits"
        )
    try:
        return with_folded_normalize(analysis, preprocessor.normalize)
    except ModelError as error:
        return _noted(
            analysis, f"normalising on the host, since doing it in the graph failed: {error}"
        )


def _has_argmax(analysis: Analysis) -> bool:
    output, rule = analysis.output, analysis.input.sizes
    competing = output.kind.has_winner or (
        output.kind is Kind.BINARY_LOGIT and output.threshold == 0.5
    )
    plain = output.layout == "NCHW" and not (output.alignment or output.convert)
    return competing and plain and 1 < analysis.channels <= 256 and rule.pixel_for_pixel


def _has_background(classes: tuple[Class, ...], kind: Kind, preprocessor: Preprocessor) -> bool:
    if kind is Kind.MULTILABEL:
        return loading.is_background(classes[0].name) or AddMultiLabelAuxiliaryCategory in map(
            type, preprocessor.steps
        )
    return loading.is_background(classes[0].name) or len(classes) == 2 or classes[0].name == "0"


def _postprocessed(analysis: Analysis, postprocess: Postprocess) -> OutputSpec:
    output = analysis.output
    if postprocess.least_output and not analysis.tail.decides:
        activation, single = analysis.tail.activation, analysis.channels == 1
        output = output.with_least_output(postprocess.least_output, activation, single)
    if postprocess.min_max and output.kind is Kind.BINARY_LOGIT:
        output = replace(output, kind=Kind.PROBABILITY, convert=sigmoid)
    return replace(output, threshold=postprocess.threshold or output.threshold)
