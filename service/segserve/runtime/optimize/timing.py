"""Keeps Winograd's algorithm only where it is seen to pay.

It trades multiplications for copies and memory, and processors with the same instructions differ
in which of those is cheaper. Every other rewrite saves work on any of them.
"""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import monotonic, thread_time

import numpy as np

from segserve.errors import ModelError, OverLimit
from segserve.geometry import Size
from segserve.runtime import session
from segserve.runtime.graph import for_device, memory
from segserve.runtime.graph.image_graph import ImageGraph
from segserve.runtime.optimize.optimizer import WINOGRAD, Optimized, optimize
from segserve.runtime.optimize.reference import ASSUMED_SIZE, test_feed
from segserve.runtime.providers import ProviderConfig

_LEAST_GAIN = 1.04
_MOST_PIXELS = 1 << 19  # A larger input is timed at a smaller size, where the graph takes one.
_LEAST_ROUNDS, _MOST_ROUNDS, _MOST_SECONDS = 3, 12, 8


def fastest(graph: ImageGraph, usual: Size | None, target: ProviderConfig) -> Optimized:
    """The optimised graph, with Winograd's algorithm or without it."""
    # Its transforms magnify rounding, which bfloat16 has too much of.
    full = optimize(graph, usual, target.provider.name, with_winograd=target.is_exact)
    if not any(text.startswith(WINOGRAD) for text in full.rewrites):
        return full
    plain, gain = optimize(graph, usual, target.provider.name, with_winograd=False), 1.0
    with suppress(ModelError, OverLimit):  # What cannot be timed gets the smaller graph.
        gain = speedup(graph, plain, full, usual or ASSUMED_SIZE, target)
    if gain >= _LEAST_GAIN:
        graph.trials.context.mark_unused(plain.added_bytes)
        return full
    graph.trials.context.mark_unused(full.added_bytes)
    note = f"left Winograd's algorithm out, since it gave {gain:.2f} times the speed here"
    return replace(plain, notes=(*plain.notes, note))


def speedup(
    graph: ImageGraph, old: Optimized, new: Optimized, size: Size, target: ProviderConfig
) -> float:
    """The two take turns. Other work can only add to a run's CPU time, so the least of each counts."""
    trials, context = replace(graph.trials, is_optional=True), graph.trials.context
    size = graph.input.fed(size.scaled(min(1, math.sqrt(_MOST_PIXELS / size.pixels))))
    feed = test_feed(graph.input, size)

    def seconds(opened: session.Session) -> float:
        start = thread_time()
        session.run(opened, feed, context)
        return thread_time() - start

    first, second = (memory.session_as_served(each.model) for each in (old, new))
    # The two runs share an arena, but their tensors differ, so each needs regions of its own.
    runs = sum(trials.run_bytes(each.model, feed, as_served=True) for each in (old, new))
    further = (target.provider.weight_copies - 1) * (first.kept + second.kept)
    with trials.running(first.kept + max(second.peak, second.kept + runs) + further):
        provider, options = target.provider, target.options()
        models = [for_device.without_constant_outputs(each.model) for each in (old, new)]
        pair = [
            session.open_session(model.SerializeToString(), each.weights, provider, options, 1)
            for model, each in zip(models, (old, new), strict=True)
        ]
        least, deadline = np.full(2, np.inf), monotonic() + _MOST_SECONDS
        for done in range(1, _MOST_ROUNDS + 1):
            times = [context.call_within(trials.timeout, partial(seconds, each)) for each in pair]
            least = np.minimum(least, times)
            gain = float(least[0] / least[1])
            # Noise only adds time, so measure more rounds before rejecting a rewrite.
            if done >= _LEAST_ROUNDS and (gain >= _LEAST_GAIN or monotonic() > deadline):
                break
    return gain
