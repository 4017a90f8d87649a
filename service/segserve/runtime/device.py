"""A session on an accelerator: whose turn it is, which shapes are compiled, and its memory."""

import logging
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from time import monotonic

import numpy as np

from segserve.context import RequestContext
from segserve.errors import ModelError, OverLimit, UnsupportedSize
from segserve.imaging.arrays import Array
from segserve.runtime import session
from segserve.runtime.graph.weights import Weights
from segserve.runtime.providers import Provider
from segserve.runtime.session import Feed, Session
from segserve.scheduling.fifo_lock import FifoLock

log = logging.getLogger(__name__)


@dataclass
class _Device:
    """One GPU or NPU, which every model on it shares."""

    lock: FifoLock = field(default_factory=FifoLock)
    users: list[weakref.ref["DeviceSession"]] = field(default_factory=list)
    retired: list[Session] = field(default_factory=list)
    """Sessions that are no longer used, and may be closed only while the device is held."""

    @contextmanager
    def held(self, context: RequestContext) -> Iterator[None]:
        with context.holding(self.lock):
            self.retired.clear()
            yield


_devices: dict[tuple[str, str], _Device] = {}
_first_start = FifoLock()
_fixed: dict[str, dict[str, str]] = {}
"""For each provider, the options with which it has started."""


_runs: dict[object, tuple[str, float, float]] = {}
"""Each run that is under way: its provider, when it began, and the seconds that it is always allowed."""
_LOAD_SECONDS = 600  # A run at load may build the device's kernels.
_COMPILE_SECONDS = 3600  # The first run of a shape may compile the whole graph.


def why_hung(timeout: float) -> str | None:
    """Describe a run that ignores its timeout, if there is one. Only a restart will end it."""
    for name, began, least in list(_runs.values()):
        seconds = monotonic() - began
        if seconds > max(timeout, least):
            return f"a run on the {name} device has not returned for {seconds:.0f} s"
    return None


class DeviceSession:
    """A model's one session on its device. Requests use a device in turn, with no CPU slot."""

    def __init__(
        self,
        provider: Provider,
        options: dict[str, str],
        expected: Collection[Hashable],
        load: RequestContext,
        resets: Sequence[Callable[[], Feed]],
    ) -> None:
        """`resets` give small inputs of shapes that are far apart, if the graph takes several."""
        self._provider = provider
        self._options = options
        self._expected = expected
        self._resets = resets
        self._has_failed = False
        self._id = options.get("device_id", "0")
        self._device = _devices.setdefault((provider.name, self._id), _Device())
        self._lock = FifoLock()
        self._load = load.job
        self._compiled: set[Hashable] = set()
        self._counted: set[Hashable] = set()
        """Compiled input sizes that count towards max_shapes. Warm-up sizes do not."""
        self._blank: Feed = {}
        self._opened: list[Session] = []
        self.cpu_operators: list[str] = []
        """One entry for each node that runs on the CPU."""
        self._parts = 0

    def open(self, model: bytes, weights: Weights, context: RequestContext) -> None:
        provider = self._provider
        # The finalizer holds these two, since it would never run if it held `self`.
        device = self._device
        opened = self._opened
        with device.held(context) if provider.one_caller else nullcontext():
            opened.append(session.open_session(model, weights, provider, self._options, 1))
        if provider.one_caller:
            # The list is emptied, so that the last reference goes with the device held.
            weakref.finalize(self, lambda: device.retired.append(opened.pop()))
        self.cpu_operators, self._parts = session.placement(opened[0])

    @contextmanager
    def starting(self, context: RequestContext) -> Iterator[None]:
        """Wrap the opening and the first run, which may fix options for the whole process."""
        provider = self._provider
        first = provider.process_wide and provider.name not in _fixed
        with context.holding(_first_start) if first else nullcontext():
            self._check_process_wide()
            try:
                yield
            except BaseException as error:
                if self._may_have_started_compiler(error):
                    _fixed.setdefault(provider.name, self._options)
                raise
            _fixed.setdefault(provider.name, self._options)

    def _check_process_wide(self) -> None:
        name = self._provider.name
        fixed = _fixed.get(name, self._options)
        for key in self._provider.process_wide:
            if fixed.get(key) != self._options.get(key):
                raise ModelError(
                    f"provider_options: {key} is {fixed.get(key, 'unset')} for this whole process, "
                    f"because {name} takes it from the first model that it compiles; give every "
                    "model the same value, and restart"
                )

    def _may_have_started_compiler(self, error: BaseException) -> bool:
        """A compiler that has started keeps its options, even if the model then fails."""
        if not (self._provider.max_shapes and self._opened):
            return False
        # A graph in several parts may fail in a later one, after the first has been compiled.
        failure = self._provider.compiler_failure_in(str(error))
        return not failure or (failure.for_each_part and self._parts > 1)

    def run(
        self, feed: Feed, size: Hashable, context: RequestContext, shrink: bool, outputs: list[str]
    ) -> list[Array]:
        with context.without_slot(), context.holding(self._lock):
            if self._provider.max_shapes and size not in self._compiled:
                return self._compile_and_run(feed, size, context, outputs)
            least = _LOAD_SECONDS if context.job is self._load else 0
            with self._device.held(context), self._watched(least):
                return self._run_with_room(feed, context, shrink, outputs)

    @contextmanager
    def _watched(self, least: float) -> Iterator[None]:
        _runs[self] = self._provider.name, monotonic(), least
        try:
            yield
        finally:
            del _runs[self]

    def _compile_and_run(
        self, feed: Feed, size: Hashable, context: RequestContext, outputs: list[str]
    ) -> list[Array]:
        """The host compiles, maybe for minutes, so other models keep the device meanwhile."""
        name = self._provider.name
        most = self._provider.max_shapes or 0
        is_for_requests = context.job is not self._load or size in self._expected
        counts = is_for_requests and size not in self._counted
        if counts and len(self._counted) >= most:
            raise UnsupportedSize(
                f"{name} compiles and keeps every input size, and this model has its {most}: "
                f"{', '.join(sorted(map(str, self._counted)))}. It has no room for {size}, so "
                "send one of those"
            )
        log.info("%s compiles input size %s", name, size)
        if counts:
            self._counted.add(size)  # It stays compiled even if this request is cancelled.
        try:
            with self._watched(_COMPILE_SECONDS):
                results = session.run(self._opened[0], feed, context, outputs=outputs)
        except (ModelError, OverLimit):
            self._counted.discard(size)
            raise
        self._compiled.add(size)
        return results

    def _run_with_room(
        self, feed: Feed, context: RequestContext, shrink: bool, outputs: list[str]
    ) -> list[Array]:
        """Run, and if the device is full, shrink its arenas and run once more.

        An arena keeps each region that it has had, and a larger tensor fits in none of them.
        """
        if not self._provider.arena_name:
            shrink = shrink and self._provider.shares_arena
            return session.run(self._opened[0], feed, context, shrink, outputs=outputs)
        if not self._blank:
            self._blank = {k: np.broadcast_to(v.dtype.type(0), v.shape) for k, v in feed.items()}
            self._device.users = [*(u for u in self._device.users if u()), weakref.ref(self)]
        with suppress(OverLimit):
            return self._run_planned(feed, context, shrink, outputs)
        self._shrink_device()
        try:
            return self._run_planned(feed, context, False, outputs)
        except OverLimit:
            self._shrink_device()
            raise

    def _run_planned(
        self, feed: Feed, context: RequestContext, shrink: bool, outputs: list[str]
    ) -> list[Array]:
        """Run, after making every layer plan anew if the last run failed.

        A convolution notes a new shape before it plans for it. If it fails in between, its next run
        of that shape uses the old plan, and gives wrong values. Two other shapes clear that plan.
        """
        run = partial(session.run, self._opened[0], context=context, outputs=outputs)
        if self._has_failed:
            for reset in self._resets:
                run(reset())
        self._has_failed = False
        try:
            return run(feed, shrink=shrink, arenas=self._arenas)
        except (ModelError, OverLimit):
            self._has_failed = True
            raise

    @property
    def _arenas(self) -> str:
        return f"{session.HOST_ARENA};{self._provider.arena_name}:{self._id}"

    def _shrink_device(self) -> None:
        for user in self._device.users:
            alive = user()
            if alive:
                session.shrink(alive._opened[0], alive._blank, alive._arenas)
