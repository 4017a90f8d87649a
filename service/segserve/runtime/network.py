"""A graph loaded on its provider: how it is opened, warmed up, compared with the CPU, and run."""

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
from segserve.runtime.failures import OpenError, RunError, ShapeError
from segserve.runtime.graph import for_device, lookup, verify
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.graph.memory import SessionBytes
from segserve.runtime.providers import CPU, Provider, ProviderConfig
from segserve.runtime.session import Feed
from segserve.runtime.trials import Trials
from segserve.scheduling.scheduler import Scheduler
from segserve.system import progress
from segserve.system.limits import MB


@dataclass(frozen=True)
class Example:
    """An input that a graph must take."""

    shape: Hashable
    """Its name in messages, and among the shapes that a provider has compiled."""
    feed: Callable[[], Feed]
    peak: int


@dataclass(eq=False)
class Network:
    """A graph's onnxruntime sessions. It knows no pictures and no classes.

    Requests that are under way may outlive a reload, so the sessions close with the last reference.
    """

    sessions: CpuSessions | DeviceSession
    provider: Provider
    options: dict[str, str]
    known: Example
    usual_outputs: list[str]
    other_outputs: list[str]
    resident_bytes: int
    cpu_nodes: int | None = None
    device_error: str | None = None
    """Set while the device fails even at the input that it ran at load."""
    has_answered: bool = False
    """Whether a request has run at the known shape. Until then, that shape may be at fault."""

    def run(
        self,
        feed: Feed,
        shape: Hashable,
        context: RequestContext,
        shrink: bool = False,
        others: bool = False,
    ) -> list[Array]:
        """Compute the usual outputs, or the `others`. With `shrink`, unused memory is given back.

        A RunError means that the input is at fault.
        """
        names = self.other_outputs if others else self.usual_outputs
        try:
            outputs = self.sessions.run(feed, shape, context, shrink, names)
        except (ModelError, OverLimit) as error:
            raise self._classified(shape, error, context) from None
        self.device_error = None
        if shape == self.known.shape:
            self.has_answered = True
        return outputs

    def run_known(self, context: RequestContext) -> list[Array]:
        known = self.known
        return self.sessions.run(known.feed(), known.shape, context, False, self.usual_outputs)

    def recheck_device(self, scheduler: Scheduler) -> None:
        """Try a failed device again, since an unready server gets no request that would do so."""
        if self.device_error:
            with suppress(SegserveError), RequestContext(scheduler) as context:
                self.run_known(context)
                self.device_error = None

    def _classified(
        self, shape: Hashable, cause: SegserveError, context: RequestContext
    ) -> SegserveError:
        """Tell an input that the network cannot take from a device that is full or has stopped working."""
        name = self.provider.name
        known = shape == self.known.shape
        if self.provider.is_device:
            full = Busy(f"the memory of the {name} device is full now; try again")
            try:
                self.run_known(context)
            except OverLimit:  # It ran this at load, so something else now holds the memory.
                return full
            except ModelError:
                self.device_error = f"the {name} device has failed: {cause}"
                return ModelError(self.device_error)
            if isinstance(cause, OverLimit) and known:
                return full
        if isinstance(cause, OverLimit):
            fix = context.job.advice or "give it more memory"
            return OverLimit("memory_limit", f"{name} ran out of memory at {shape}; {fix}")
        if any(call in str(cause) for call in self.provider.vendor_calls):
            return ModelError(
                f"the {name} device failed at {shape} ({cause}); it may be short of memory"
            )
        if not known:
            return cause
        if not (self.provider.is_device or self.has_answered):
            return _bad_shape(self.provider, self.known, cause)
        return ModelError(f"the network failed: {cause}")


log = logging.getLogger(__name__)
_DEVICE_WORKSPACE = 2048 * MB


@dataclass(frozen=True)
class Examples:
    """The inputs with which a network is warmed up and checked."""

    warm_ups: Sequence[Example]
    are_usual: bool = True
    """Whether requests will have these very shapes."""
    resets: Sequence[Callable[[], Feed]] = ()
    """Small inputs that make a device's layers plan anew after a failed run."""
    ordered: bool = True
    """False where rounding may change the order or the count of an output's rows."""


def open_network(
    model: Graph,
    trials: Trials,
    target: ProviderConfig,
    examples: Examples,
    largest_peak: int,
    usual_outputs: int | None = None,
) -> Network:
    """A run gives the first `usual_outputs` of the graph's outputs, unless it asks for the others."""
    progress.step("opening the network")
    provider = target.provider
    known = examples.warm_ups[0]
    model = provider.compatible_graph(model)
    target = replace(target, precision=provider.precision_for(model, target.precision))
    on_cpu = trials.session_bytes(model)
    further_copies = (provider.weight_copies - 1) * on_cpu.kept
    needs = SessionBytes(on_cpu.kept + further_copies, on_cpu.peak + further_copies)
    # An arena that cannot be shrunk may keep regions for each of its shapes.
    arena = _DEVICE_WORKSPACE + 2 * on_cpu.kept + (provider.max_shapes or 2) * largest_peak
    options = target.options(arena)
    sessions: CpuSessions | DeviceSession
    try:
        if provider.is_device:
            sessions = _on_device(model, trials, target, options, examples, needs)
            count = 1
        else:
            sessions = CpuSessions(model.SerializeToString(), trials, target, options, needs)
            count = sessions.warm_up(known.feed, trials, known.peak, examples.are_usual)
    except (RunError, ShapeError) as error:
        raise _bad_shape(provider, known, error) from None
    except OpenError as error:
        fix = "check provider_options, or pass --provider cpu"
        if provider.is_reference:
            fix = "export or convert it again"
        raise ModelError(f"{error}; {fix}") from None
    names = lookup.output_names(model)
    usual = names[:usual_outputs]
    others = names[len(usual) :]
    network = Network(sessions, provider, options, known, usual, others, count * needs.kept)
    if not provider.is_reference:
        network.cpu_nodes = len(sessions.cpu_operators)
        if sessions.cpu_operators:
            counts = ", ".join(f"{n} {op}" for op, n in Counter(sessions.cpu_operators).items())
            log.info("%s leaves these nodes to the CPU: %s", provider.name, counts)
        rounded = for_device.has_float16_weights(model) or lookup.is_quantized(model)
        _compare_with_cpu(network, model, trials, target.is_exact and not rounded, examples.ordered)
    return network


def _on_device(
    model: Graph,
    trials: Trials,
    target: ProviderConfig,
    options: dict[str, str],
    examples: Examples,
    needs: SessionBytes,
) -> DeviceSession:
    context = trials.context
    warm_ups = examples.warm_ups
    served, weights = target.provider.device_graph(model, trials, target.precision)
    expected = [example.shape for example in warm_ups if examples.are_usual]
    device = DeviceSession(target.provider, options, expected, context, examples.resets)

    def warm_up(example: Example) -> None:
        names = lookup.output_names(served)[:1]
        run = partial(device.run, example.feed(), example.shape, context, False, names)
        # A device may compile for minutes, and the trials have shown that the graph returns.
        context.call_within(None, run)

    example = warm_ups[0]
    try:
        # Other loads may wait for the start, so all its memory is reserved before it.
        with trials.opening(needs), trials.running(max(each.peak for each in warm_ups)):
            with device.starting(context):
                device.open(served.SerializeToString(), weights, context)
                warm_up(example)
            for example in warm_ups[1:]:
                warm_up(example)
    except RunError as error:
        raise _explain_warm_up(target.provider, model, trials, example, error) from None
    except UnsupportedSize as error:
        raise ModelError(str(error)) from None
    return device


def _compare_with_cpu(
    network: Network, model: Graph, trials: Trials, exact: bool, ordered: bool
) -> None:
    """Refuse a result that differs from the CPU's, since a provider can be wrong with no error."""
    context = trials.context
    needs = trials.session_bytes(model)
    with trials.running(needs.peak + network.known.peak):
        ours = context.call_within(None, partial(network.run_known, context))
        on_cpu = session.open_session(model.SerializeToString(), trials.weights, CPU, {}, 1)
        run = partial(
            session.run, on_cpu, network.known.feed(), context, True, outputs=network.usual_outputs
        )
        theirs = context.call_within(trials.timeout, run)
        for pair in zip(ours, theirs, strict=True):
            difference = verify.provider_difference(*pair, exact=exact, ordered=ordered)
            if difference:
                raise ModelError(
                    f"{network.provider.name} gives another result than the CPU ({difference}); try "
                    "--no-optimize or --precision float32, or pass --provider cpu"
                )


def _explain_warm_up(
    provider: Provider, model: Graph, trials: Trials, example: Example, error: Exception
) -> ModelError:
    """The error for a failed warm-up. It blames the shape only if the CPU fails on it too."""
    failure = provider.compiler_failure_in(str(error))
    if failure:
        return ModelError(f"{failure.cause} ({error}); {failure.fix}")
    try:
        trials.open(model)(example.feed())
    except ModelError:
        return _bad_shape(provider, example, error)
    return ModelError(
        f"the network runs its {example.shape} input on the CPU, but not on {provider.name} "
        f"({error}); check the device and provider_options, or pass --provider cpu"
    )


def _bad_shape(provider: Provider, example: Example, error: Exception) -> ModelError:
    options = "" if provider.is_reference else ", and provider_options"
    return ModelError(
        f"the network cannot run its {example.shape} input on {provider.name} ({error}); check "
        f"the sizes in deploy.yaml and serve.yaml{options}"
    )
