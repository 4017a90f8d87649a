"""The option `smooth`: a moving average of the probabilities, from frame to frame."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from segserve.imaging.resampler import Resampler1D
from segserve.imaging.scores import LazyResize, ScoreRegion
from segserve.predictors.frame_state import Carried
from segserve.predictors.semantic.graph.output_spec import Kind
from segserve.predictors.semantic.layers import LayerReader
from segserve.results.spec import SemanticSpec
from segserve.work import Work

_NAME = "probabilities"
_MOST_LOGIT = 80  # This stands for the infinite logit of a probability of 1.


def state_bytes(spec: SemanticSpec, kind: Kind) -> int:
    """The bytes of the average that a frame leaves."""
    return 4 * _planes(spec, kind) * spec.size.pixels if spec.options.smooth else 0


def peak_bytes(spec: SemanticSpec, kind: Kind) -> int:
    """The bytes that `smoothed` takes. For a multilabel model it holds logits beside the average."""
    return state_bytes(spec, kind) * (2 if kind is Kind.MULTILABEL else 1)


def _planes(spec: SemanticSpec, kind: Kind) -> int:
    """A binary model needs only its foreground's plane, and `unknown` has no probability."""
    if kind in (Kind.BINARY_LOGIT, Kind.PROBABILITY):
        return 1
    return len(spec.classes) - 1 if spec.has_unknown else len(spec.classes)


def smoothed(
    spec: SemanticSpec,
    regions: Iterable[ScoreRegion],
    reader: LayerReader,
    carried: Carried,
    work: Work,
) -> tuple[list[ScoreRegion], LayerReader]:
    """Average a frame into the state. Returns the average as scores, and the reader for those."""
    weight = spec.options.smooth
    planes = _planes(spec, reader.kind)
    last = carried.arrays.get(_NAME)
    average = np.empty((planes, *spec.size.shape), np.float32)
    with work.timed("postprocess"):
        for region in regions:
            for _, piece in region.pieces():
                work.check_cancelled()
                place = (slice(None), *piece.window.slices)
                now = reader.probabilities(piece.values())[-planes:]
                average[place] = now if last is None else weight * last[place] + (1 - weight) * now
        carried.arrays[_NAME] = average

        scores = average
        if reader.kind is Kind.MULTILABEL:
            scores = np.maximum(1 - average, 0)
            with np.errstate(divide="ignore"):
                np.log(np.divide(average, scores, out=scores), out=scores)
            np.clip(scores, -_MOST_LOGIT, _MOST_LOGIT, out=scores)
        elif reader.kind.has_winner:
            reader = replace(reader, kind=Kind.CLASS_WEIGHTS)
        else:
            reader = replace(reader, kind=Kind.PROBABILITY)
    rows, columns = map(Resampler1D.identity, spec.size.shape)
    return [ScoreRegion((LazyResize(scores, rows, columns),))], reader
