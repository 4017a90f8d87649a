"""Applies the rewrites in order, and keeps those that leave the result as it was."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from onnx import ModelProto

from segserve.errors import ModelError, OverLimit, SegserveError
from segserve.geometry import Size
from segserve.runtime.graph import memory
from segserve.runtime.graph.image_graph import ImageGraph
from segserve.runtime.graph.lookup import opset_of
from segserve.runtime.graph.weights import Weights
from segserve.runtime.optimize import kernels, resize
from segserve.runtime.optimize.graph import ShapedGraph
from segserve.runtime.optimize.pieces import ReferencePieces
from segserve.runtime.optimize.reference import ReferenceTrials
from segserve.runtime.optimize.rewrites import (
    attention,
    channel_reduction,
    channel_shuffle,
    conv_before_resize,
    fast_resize,
    hard_swish,
    merge_convolutions,
    pad_channels,
    separate_bias,
    taps_before_resize,
    token_layers,
    winograd,
)
from segserve.runtime.providers import PROVIDERS, Provider
from segserve.system import progress

_OLDEST_OPSET = 11  # Resize and Slice took other inputs before it.


@dataclass(frozen=True)
class Optimized:
    """The graph to serve. It is the original if no rewrite applied."""

    model: ModelProto
    weights: Weights
    """The model's large weights, which take the place of the original's."""
    rewrites: tuple[str, ...] = ()
    """What was done."""
    notes: tuple[str, ...] = ()
    """What was dropped, and why."""
    added_bytes: int = 0
    """What is reserved for the weights that it does not share with the original."""


@dataclass(frozen=True)
class Rewrite:
    """A function that edits a graph, and the words in which its work is reported."""

    label: str
    apply: Callable[[ShapedGraph], int]


WINOGRAD = "3x3 convolution by Winograd's algorithm"
_TOKENS = Rewrite(
    "transformer layer kept in the image layout", token_layers.convert_around_convolutions
)
# These save arithmetic, so they help on any device.
GENERAL = (
    Rewrite("decoder's linear layer as a 1x1 convolution", token_layers.convert_projections),
    Rewrite("1x1 convolution moved ahead of Resize", conv_before_resize.apply),
    Rewrite("consecutive linear layers merged", merge_convolutions.apply),
)
# This needs a kernel of onnxruntime's own, on any processor.
FUSED = (Rewrite("attention fused", attention.apply),)
# These suit onnxruntime's kernels for x86. Those after the padding need whole blocks.
BLOCKED = (
    Rewrite("hard swish spelt with HardSigmoid", hard_swish.apply),
    Rewrite("3x3 convolution moved ahead of Resize", taps_before_resize.apply),
    Rewrite("channels padded to whole blocks", pad_channels.apply),
    _TOKENS,
    Rewrite("channel shuffle as a Gather", channel_shuffle.apply),
    Rewrite(WINOGRAD, winograd.apply),
    Rewrite("Resize moved to a vectorised kernel", fast_resize.apply),
    Rewrite("reduction over channels vectorised", channel_reduction.apply),
)


def _fused_for(provider: str | None) -> tuple[Rewrite, ...]:
    return FUSED if provider and PROVIDERS[provider].is_reference else ()


def _rewrites_for(provider: Provider | None, is_exact: bool) -> tuple[Rewrite, ...]:
    if provider is None or provider.x86_rewrites == "none" or not kernels.block_size():
        return GENERAL
    if provider.x86_rewrites == "all":
        return GENERAL + BLOCKED
    if not is_exact:
        widest = Rewrite(WINOGRAD, winograd.apply_in_bfloat16)
        return (*GENERAL, _TOKENS, widest, Rewrite("bias kept in float32", separate_bias.apply))
    wide_only = partial(winograd.apply, least_channels=provider.least_winograd_channels)
    return (*GENERAL, _TOKENS, Rewrite(WINOGRAD, wide_only))


def optimize(
    graph: ImageGraph, usual: Size | None, provider: str | None, is_exact: bool = True
) -> Optimized:
    """A graph with the same input, outputs and results, at every size at which the original runs.

    Work is counted at the input size `usual`. A rewrite that fails or changes the result is
    dropped with a note. With no `provider`, only the rewrites that suit any runtime are tried.
    The choice follows from the graph and the processor's features, so replicas get one graph.
    """
    rewrites = _rewrites_for(PROVIDERS[provider] if provider else None, is_exact)
    return _apply(graph, ReferenceTrials(graph, usual), _fused_for(provider) + rewrites)


def fuse_attention(graph: ImageGraph, provider: str) -> Optimized:
    """As `optimize` with that one rewrite, for which a graph of one size is never run whole."""
    reference = ReferencePieces(graph) if all(graph.input.fixed) else ReferenceTrials(graph, None)
    return _apply(graph, reference, _fused_for(provider))


def _apply(graph: ImageGraph, reference: ReferenceTrials, rewrites: Sequence[Rewrite]) -> Optimized:
    best = Optimized(graph.model, graph.trials.weights)
    if opset_of(graph.model) < _OLDEST_OPSET:
        return best
    attempt = partial(_attempt, best, reference)
    try:
        result = attempt(rewrites)
        if isinstance(result, Optimized):
            return result
        # Together they fail, so add them one at a time to find those that are at fault.
        kept: list[Rewrite] = []
        notes = []
        for rewrite in rewrites:
            result = attempt([*kept, rewrite])
            if isinstance(result, Optimized):
                graph.trials.context.mark_unused(best.added_bytes)
                best = result
                kept.append(rewrite)
            else:
                notes.append(f'dropped the rewrite "{rewrite.label}": {result}')
    except OverLimit:
        notes = ["there was too little memory to optimise the graph in full"]
    return replace(best, notes=tuple(notes))


def _attempt(
    original: Optimized, reference: ReferenceTrials, rewrites: Sequence[Rewrite]
) -> Optimized | str:
    """The rewritten and checked graph, or the reason why there is none."""
    try:
        progress.step("optimising the graph")
        result = _rewrite(original, reference, rewrites)
        if result is not original:
            progress.step("verifying the optimised graph")
            with reference.trials.keeping(result.added_bytes):
                reference.check(result.model, result.weights)
    except ModelError as error:
        return str(error)
    except SegserveError:  # A load that is stopped or short of memory is no fault of a rewrite.
        raise
    except Exception as error:  # A fault in a rewrite must not stop a working model from loading.
        return f"{type(error).__name__}: {error}"
    return result


def _rewrite(
    original: Optimized, reference: ReferenceTrials, rewrites: Sequence[Rewrite]
) -> Optimized:
    graph = ShapedGraph(original.model, original.weights, reference)
    trials = reference.trials
    try:
        # A rewrite works on copies of the weights, and the graph reserves those that it is given.
        with trials.reserving(memory.editing(original.model)):
            done = []
            for rewrite in rewrites:
                places = rewrite.apply(graph)
                if places:
                    done.append(f"{rewrite.label} ({places})")
            if not done:
                return original
            resize.declare_sizes(graph)
            model = graph.to_model()
    finally:
        trials.context.mark_unused(graph.reserved_bytes)
    shared = set(map(id, original.weights.values()))
    added = sum(len(data) for data in graph.kept_weights.values() if id(data) not in shared)
    grown = max(0, memory.graph_copies(model) - memory.graph_copies(original.model))
    return Optimized(model, graph.kept_weights, tuple(done), added_bytes=added + grown)
