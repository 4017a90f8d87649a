"""A graph loaded on its provider. It maps tensors to tensors, from any thread."""

from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass

from segserve.context import RequestContext
from segserve.errors import Busy, ModelError, OverLimit, SegserveError
from segserve.imaging.arrays import Array
from segserve.runtime.cpu import CpuSessions
from segserve.runtime.device import DeviceSession
from segserve.runtime.providers import Provider
from segserve.runtime.session import Feed
from segserve.scheduling.scheduler import Scheduler


@dataclass(frozen=True)
class Example:
    """An input that a graph is known to take."""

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
        return ModelError(f"the network failed: {cause}") if known else cause
