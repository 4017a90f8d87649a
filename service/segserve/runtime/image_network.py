"""A network that takes one image, at any size that its graph runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic

import numpy as np
from PIL import Image

from segserve.context import RequestContext
from segserve.errors import Cancelled, ModelError, OverLimit, UnsupportedSize
from segserve.geometry import Size
from segserve.imaging.arrays import Array, argmax
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.runtime.failures import RunError
from segserve.runtime.footprint import Footprint
from segserve.runtime.graph import for_device, lookup, memory
from segserve.runtime.graph.image_graph import ImageGraph
from segserve.runtime.input_spec import InputSpec, fold_normalize, with_input
from segserve.runtime.network import Example, Examples, Network, open_network
from segserve.runtime.providers import ProviderConfig
from segserve.runtime.session import Feed
from segserve.scheduling.fifo_lock import FifoLock
from segserve.system.allocator import trim_heap
from segserve.system.built_in import SAMPLE_PHOTO
from segserve.system.limits import MB

_TIDY_SECONDS = 0.5
_LEAST_AGREEMENT = 0.99


@dataclass(frozen=True)
class ExpectedInputs:
    """What a model's config says of the images that its network will get."""

    normalize: Affine
    expected: Sequence[Size]
    """The input sizes that it fixes."""
    largest: Size
    """The largest input size that is allowed."""
    keeps_bytes: bool = False
    """Whether the transforms leave a photo's samples as whole numbers."""
    argmax_over: int = 0
    """The number of classes, where a plain mask is the argmax of scores at the input's size."""
    ordered: bool = True
    """False where rounding may change the order or the count of an output's rows."""
    size_advice: str = ""
    """What else a user of this kind of model can do about an input size that is refused."""


class ImageNetwork:
    """Runs a graph on one image, of any size that the graph takes.

    On most providers, the usual input gets a graph of its own, which has a fixed size or is fed
    bytes. The general graph then opens at the first request that needs it.
    """

    def __init__(
        self,
        graph: ImageGraph,
        footprint: Footprint,
        target: ProviderConfig,
        inputs: ExpectedInputs,
    ) -> None:
        self.input = graph.input
        self.footprint = footprint
        self._target = target
        self._inputs = inputs
        provider = target.provider
        self._largest_tensor = provider.largest_exact_tensor(target.options())
        # Requests of a size that does not fit will be refused, but those with smaller tiles may run.
        room = graph.trials.context.reservable - graph.trials.session_bytes(graph.model).kept
        expected = [
            s for s in inputs.expected if footprint.peak(s) <= room and self._addressable(s)
        ]
        self.known_size = self._last_size = expected[0] if expected else graph.trial_size
        """An input size that must run, as the warm-up checks."""
        self._tidied = 0.0
        self._opening = FifoLock()
        can_label = (
            provider.is_device and inputs.argmax_over > 0 and lookup.opset_of(graph.model) >= 11
        )
        # A provider that compiles each shape cannot take the labels' size as an input. Labels at
        # the input's size are of no use where every photo is resized or tiled.
        self.resizes_labels = can_label and not provider.max_shapes
        self.gives_labels = self.resizes_labels or (can_label and len(expected) != 1)
        self._classes = inputs.argmax_over if self.resizes_labels else 0
        usual = self.input
        # On onnxruntime's own kernels, a fixed size gains only 2%.
        if len(expected) == 1 and not provider.is_reference:
            usual = replace(usual, batch=usual.batch or 1, fixed=expected[0])
        as_bytes = provider.has_bytes and inputs.keeps_bytes and not usual.takes_pixels
        special = as_bytes or usual.fixed != self.input.fixed
        model = graph.model if usual == self.input else with_input(graph.model, usual)
        if as_bytes:
            model, usual = fold_normalize(model, usual, inputs.normalize, usual.layout)
        self._usual_input = usual
        self._unopened = graph if special else None
        self.opened = [self._open(replace(graph, model=model, input=usual), expected)]
        if self.gives_labels:
            self._check_labels(graph.trials.context)
        kept_bytes = lookup.weight_bytes(graph.model) if special else 0
        self.resident_bytes = self.opened[0].resident_bytes + kept_bytes

    def _open(self, graph: ImageGraph, expected: Sequence[Size]) -> Network:
        model = graph.model
        spec = graph.input
        output_count = len(model.graph.output)
        if self.gives_labels:
            model = for_device.with_labels(
                model, self._target.provider.has_bytes, self.resizes_labels
            )
        # These closures must not hold `self`, or its sessions would wait for the garbage collector.
        feed = partial(_test_feed, spec, self._inputs.normalize, self._classes)
        sizes = expected or [spec.fitted(graph.trial_size)]
        further = Size(graph.trial_size.width + 128, graph.trial_size.height + 128)
        resets = dict.fromkeys(
            spec.fitted(spec.sizes.padded(size)) for size in (further, graph.trial_size)
        )
        examples = Examples(
            [Example(size, partial(feed, size), self.footprint.peak(size)) for size in sizes],
            bool(expected),
            [partial(feed, size) for size in resets] if len(resets) > 1 else (),
            self._inputs.ordered,
        )
        peak = self.footprint.peak(self._inputs.largest)
        return open_network(model, graph.trials, self._target, examples, peak, output_count)

    def _check_labels(self, context: RequestContext) -> None:
        """Compare the labels with the network's own scores, which were compared with the CPU's."""
        network = self.opened[0]
        known = network.known
        with context.reserving(2 * known.peak):
            feed = known.feed()
            scores = network.run(feed, known.shape, context)[0][0]
            if self.resizes_labels:
                feed[for_device.LABEL_SIZE][2:] = scores.shape[1:]
            labels = network.run(feed, known.shape, context, others=True)[0][0]
            if np.mean(labels == argmax(scores)) < _LEAST_AGREEMENT:
                raise ModelError(
                    f"the labels that {network.provider.name} gives are not those of its own scores; "
                    "pass --provider cpu"
                )

    def _addressable(self, size: Size) -> bool:
        return self.footprint.largest(size) <= self._largest_tensor

    def tensor(self, planes: Array) -> Array:
        """Turn (channels, height, width) in pixel units into what `run` takes."""
        usual = self._usual_input
        _, height, width = planes.shape
        if usual.dtype != self.input.dtype and self._is_usual(Size(width, height)):
            with np.errstate(invalid="ignore"):
                whole = planes.astype(np.uint8, copy=False)
            if whole is planes or np.array_equal(whole, planes):
                return usual.tensor(whole, self._inputs.normalize)
        return self.input.tensor(planes, self._inputs.normalize)

    def _is_usual(self, size: Size) -> bool:
        return self._usual_input.fitted(size) == size

    def run(self, tensor: Array, context: RequestContext) -> list[Array]:
        return self._run(tensor, None, context)

    def labels(self, tensor: Array, size: Size | None, context: RequestContext) -> Array | None:
        """The argmax of the scores at this size, else at their own. None if any score is not finite."""
        labels, total = self._run(tensor, size or self.input.size_of(tensor), context)
        return labels[:1] if np.isfinite(total).all() else None

    def _run(self, tensor: Array, label_size: Size | None, context: RequestContext) -> list[Array]:
        size = self.input.size_of(tensor)
        # Blocks that fitted one size only fragment the arena and the heap for the next. Giving them
        # back at every change of size would cost mixed traffic a third of its throughput.
        tidy = size != self._last_size and monotonic() > self._tidied + _TIDY_SECONDS
        if tidy:
            self._tidied = monotonic()
            trim_heap()
        self._last_size = size
        if not self._addressable(size):
            raise OverLimit(
                "network_too_large",
                f"at {size} the network has a tensor of {self.footprint.largest(size) / MB:.0f} MB, "
                f"and {self._target.provider.name} is exact on this GPU only up to "
                f"{self._largest_tensor / MB:.0f} MB; {context.job.advice or 'use a smaller input'}",
            )
        if self._is_usual(size) and tensor.dtype == self._usual_input.dtype:
            network = self.opened[0]
            spec = self._usual_input
        else:
            network = self._general(context)
            spec = self.input
        feed = _feed(spec, tensor, self._classes, label_size)
        try:
            return network.run(feed, size, context, shrink=tidy, others=bool(label_size))
        except RunError as error:
            refusal = (
                f"the network cannot run an input of {size}, since {error}; it runs "
                f"{self.known_size}, so resize the image"
            )
        except UnsupportedSize as error:
            refusal = str(error)
        raise UnsupportedSize(", or ".join(filter(None, (refusal, self._inputs.size_advice))))

    def _general(self, context: RequestContext) -> Network:
        if self._unopened:
            with context.without_slot(), context.holding(self._opening):
                graph = self._unopened  # Another request may have opened it meanwhile.
                if graph:
                    # The requests that wait for this load may hold the memory that it needs.
                    load = RequestContext(context.scheduler, waits=False)
                    stop = partial(load.cancel, Cancelled("its request has ended"))
                    with load, context.interruptible(stop), context.timed("infer"):
                        load.reserve(memory.graph_copies(graph.model))
                        graph = replace(graph, trials=replace(graph.trials, context=load))
                        self.opened = [*self.opened, self._open(graph, ())]
                        load.make_resident(self.opened[-1], self.opened[-1].resident_bytes)
                    self._unopened = None
        return self.opened[-1]


def _feed(spec: InputSpec, tensor: Array, classes: int, size: Size | None = None) -> Feed:
    """`classes` is 0 for a graph that resizes no labels. Unwanted labels get the least size."""
    shape = np.array([len(tensor), classes, *(size or Size(1, 1)).shape], np.int64)
    return {spec.name: tensor} | ({for_device.LABEL_SIZE: shape} if classes else {})


def _test_feed(spec: InputSpec, normalize: Affine, classes: int, size: Size) -> Feed:
    """An input that is mostly a photo, since a network may give 0 all over noise, right or wrong."""
    planes = spec.test_image(size)
    photo = np.array(Image.open(SAMPLE_PHOTO).resize(size)).transpose(2, 0, 1)
    columns = slice(0, size.width * 3 // 4)
    planes[..., columns] = photo[np.arange(spec.channels) % 3][..., columns]
    return _feed(spec, spec.tensor(planes, normalize), classes)
