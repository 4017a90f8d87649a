"""A graph loaded on its provider. It maps tensors to tensors, from any thread."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from segserve.context import RequestContext
from segserve.errors import Busy, ModelError, OverLimit, SegserveError, UnsupportedSize
from segserve.imaging.arrays import Array
from segserve.runtime import session
from segserve.runtime.cpu import CpuSessions
from segserve.runtime.device import DeviceSession
from segserve.runtime.graph import for_device, lookup, verify
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.providers import CANN, CPU, CUDA, OPENVINO, Target
from segserve.runtime.session import Feed, RunError
from segserve.runtime.trials import Trials
from segserve.scheduling.scheduler import Scheduler
from segserve.system.limits import MB

log = logging.getLogger(__name__)
_DEVICE_WORKSPACE = 2048 * MB
_SESSION_BYTES, _NODE_BYTES = MB, 6 << 10  # A session keeps this much beside its weights.


@dataclass(frozen=True)
class Example:
    """An input that a graph is known to take."""

    shape: Hashable
    """Names it in messages, and among the shapes that a provider has compiled."""
    feed: Callable[[], Feed]
    peak: int


@dataclass(frozen=True)
class Examples:
    """The inputs with which a network is warmed up, checked and probed."""

    warm_ups: Sequence[Example]
    are_usual: bool = True
    """Whether requests will have these very shapes."""
    resets: Sequence[Callable[[], Feed]] = ()
    ordered: bool = True
    """False where rounding may change the order or the count of an output's rows."""


class Network:
    """A graph's onnxruntime sessions. It knows no pictures and no classes."""

    def __init__(
        self,
        model: Graph,
        trials: Trials,
        target: Target,
        examples: Examples,
        largest_peak: int,
        usual_outputs: int | None = None,
    ) -> None:
        """`run` gives the first `usual_outputs` of the graph's outputs, unless it is asked for the rest."""
        self.provider, self._known = target.provider, examples.warm_ups[0]
        if self.provider is OPENVINO:
            model = for_device.without_constant_outputs(model)
        names = lookup.output_names(model)
        self._usual, self._rest = names[:usual_outputs], names[usual_outputs or len(names) :]
        weight_bytes = lookup.weight_bytes(model)
        self.resident_bytes = (
            int(1.1 * weight_bytes) + _SESSION_BYTES + _NODE_BYTES * len(model.graph.node)
        )
        # An arena that cannot be shrunk may keep regions for each of its shapes.
        arena = (
            _DEVICE_WORKSPACE + 2 * weight_bytes + (self.provider.max_shapes or 2) * largest_peak
        )
        halved = for_device.has_float16_weights(model)
        if halved and self.provider is CUDA:
            target = replace(target, precision="float16")
        self.options = target.options(arena)
        self.device_error: str | None = None
        """Set while the device fails even at the input that it ran at load."""
        self.cpu_nodes: int | None = None
        self._sessions: CpuSessions | DeviceSession
        try:
            if self.provider.is_device:
                self._open_on_device(model, trials, target, examples)
            else:
                self._open_on_cpu(model, trials, target.threads, examples)
        except ModelError as error:
            # A graph that is fixed at a size which it cannot run fails as it is opened.
            if "ShapeInferenceError" in str(error):
                raise self._bad_shape(self._known, error) from None
            if self.provider is CPU or "cannot load the graph" not in str(error):
                raise
            raise ModelError(f"{error}; check provider_options, or pass --provider cpu") from None
        if self.provider is not CPU:
            exact = target.is_exact and not (halved or lookup.is_quantized(model))
            self._compare_with_cpu(model, trials, exact, examples.ordered)

    def _open_on_cpu(self, model: Graph, trials: Trials, threads: int, examples: Examples) -> None:
        self._sessions = CpuSessions(
            model.SerializeToString(), trials, self.provider, self.options, threads
        )
        self.resident_bytes *= self.provider.weight_copies
        try:
            self.resident_bytes *= self._sessions.warm_up(
                self._known.feed, trials, self._known.peak, examples.are_usual, self.resident_bytes
            )
        except RunError as error:
            raise self._bad_shape(self._known, error) from None
        if self.provider is not CPU:
            self._note_placement(session.placement(self._sessions.one_thread)[0])

    def _open_on_device(
        self, model: Graph, trials: Trials, target: Target, examples: Examples
    ) -> None:
        served, weights, context = model, trials.weights, trials.context
        if (
            self.provider is CUDA
            and target.precision == "float16"
            and not for_device.has_float16_weights(model)
        ):
            with context.reserving(3 * lookup.weight_bytes(model)):
                served, weights = for_device.in_float16(served, weights)
        if self.provider is CANN:
            served = for_device.without_layer_norms(served)
            # Compiled graphs are cached under the graph's name and a hash that ignores weights.
            digest = hashlib.sha256(served.SerializeToString())
            for data in weights.values():
                digest.update(data)
            served.graph.name = digest.hexdigest()[:32]
        expected = [example.shape for example in examples.warm_ups if examples.are_usual]
        self._sessions = device = DeviceSession(
            self.provider, self.options, expected, context, examples.resets
        )

        def warm_up(example: Example) -> None:
            # A device may compile for minutes, and the trials have shown that the graph returns.
            context.call_within(None, partial(self._run_example, example, context))

        example = self._known
        try:
            with context.reserving(max(each.peak for each in examples.warm_ups)):
                with device.starting(context):
                    device.open(served.SerializeToString(), weights, context)
                    warm_up(example)
                for example in examples.warm_ups[1:]:
                    warm_up(example)
        except RunError as error:
            raise self._explain_warm_up(model, trials, example, error) from None
        except UnsupportedSize as error:
            raise ModelError(str(error)) from None
        self._note_placement(device.cpu_operators)

    def _note_placement(self, on_cpu: list[str]) -> None:
        self.cpu_nodes = len(on_cpu)
        if on_cpu:
            counts = ", ".join(f"{n} {op}" for op, n in Counter(on_cpu).items())
            log.info("%s leaves these nodes to the CPU: %s", self.provider.name, counts)

    def _compare_with_cpu(self, model: Graph, trials: Trials, exact: bool, ordered: bool) -> None:
        """A provider can compute a graph wrongly and report no error."""
        context = trials.context
        with context.reserving(self._known.peak):
            ours = context.call_within(None, partial(self._run_example, self._known, context))
            on_cpu = session.open_session(model.SerializeToString(), trials.weights, CPU, {}, 1)
            run = partial(
                session.run, on_cpu, self._known.feed(), context, True, outputs=self._usual
            )
            theirs = context.call_within(trials.timeout, run)
            for pair in zip(ours, theirs, strict=True):
                if difference := verify.provider_difference(*pair, exact=exact, ordered=ordered):
                    raise ModelError(
                        f"{self.provider.name} gives another result than the CPU ({difference}); try "
                        "--no-optimize or --precision float32, or pass --provider cpu"
                    )

    def _explain_warm_up(
        self, model: Graph, trials: Trials, example: Example, error: Exception
    ) -> ModelError:
        """Only where the CPU fails too is the shape at fault."""
        if fault := self.provider.fault_in(str(error)):
            return ModelError(f"{fault.cause} ({error}); {fault.fix}")
        try:
            trials.open(model)(example.feed())
        except ModelError:
            return self._bad_shape(example, error)
        return ModelError(
            f"the network runs its {example.shape} input on the CPU, but not on {self.provider.name} "
            f"({error}); check the device and provider_options, or pass --provider cpu"
        )

    def _bad_shape(self, example: Example, error: Exception) -> ModelError:
        return ModelError(
            f"the network cannot run its {example.shape} input on {self.provider.name} ({error}); check "
            "the sizes in deploy.yaml and serve.yaml, and provider_options"
        )

    def run(
        self,
        feed: Feed,
        shape: Hashable,
        context: RequestContext,
        shrink: bool = False,
        rest: bool = False,
    ) -> list[Array]:
        """A RunError means that the input is at fault. With `shrink`, unused memory is given back."""
        try:
            outputs = self._run(feed, shape, context, shrink, self._rest if rest else self._usual)
        except (ModelError, OverLimit) as error:
            raise self._classified(shape, error, context) from None
        self.device_error = None
        return outputs

    def _run(
        self, feed: Feed, shape: Hashable, context: RequestContext, shrink: bool, outputs: list[str]
    ) -> list[Array]:
        if isinstance(self._sessions, DeviceSession):
            return self._sessions.run(feed, shape, context, shrink, outputs)
        return self._sessions.run(feed, context, shrink, outputs)

    def _run_example(self, example: Example, context: RequestContext) -> list[Array]:
        return self._run(example.feed(), example.shape, context, False, self._usual)

    def recheck_device(self, scheduler: Scheduler) -> None:
        """An unready server gets no request that would show that its device has recovered."""
        if self.device_error:
            with suppress(SegserveError), RequestContext(scheduler) as context:
                self._run_example(self._known, context)
                self.device_error = None

    def _classified(
        self, shape: Hashable, cause: SegserveError, context: RequestContext
    ) -> SegserveError:
        """Tell an input that the network cannot take from a device that is full or has stopped working."""
        name, known = self.provider.name, shape == self._known.shape
        if self.provider.is_device:
            full = Busy(f"the memory of the {name} device is full now; try again")
            try:
                self._run_example(self._known, context)
            except OverLimit:  # It ran this at load, so something else now holds the memory.
                return full
            except ModelError:
                self.device_error = f"the {name} device has failed: {cause}"
                return ModelError(self.device_error)
            if isinstance(cause, OverLimit) and known:
                return full
        if isinstance(cause, OverLimit):
            return OverLimit(
                "memory_limit", f"{name} ran out of memory at {shape}; use a smaller tile"
            )
        if any(call in str(cause) for call in self.provider.vendor_calls):
            return ModelError(
                f"the {name} device failed at {shape} ({cause}); it may be short of memory"
            )
        return ModelError(f"the network failed: {cause}") if known else cause
