"""Clicks that overlap share one run of the encoder."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from parts.instances import copied, photo_of
from parts.server import wait_for
from segserve.context import RequestContext
from segserve.errors import Cancelled
from segserve.predictors.prompted.predictor import Embeddings
from segserve.scheduling.memory import MemoryBudget
from segserve.scheduling.scheduler import Scheduler
from segserve.system.limits import MB

ENCODING, REST = 100 * MB, 10 * MB


class Clicks:
    """Requests for one photo, with two cores and the memory for two runs of the encoder."""

    def __init__(self, count):
        self.scheduler = Scheduler(2, MemoryBudget(2 * ENCODING + (count + 1) * REST, 0))
        self.embeddings, self.finish, self.runs = Embeddings(1, 4), threading.Event(), []
        self.contexts = [RequestContext(self.scheduler) for _ in range(count)]
        self.futures = [self._submit(self.contexts[0])]
        wait_for(lambda: self.runs)
        self.futures += map(self._submit, self.contexts[1:])
        wait_for(lambda: all(context.job.blocked for context in self.contexts[1:]))

    def _submit(self, context):
        def encode():
            self.runs.append(context.job.held)
            while not self.finish.wait(0.005):
                context.check_cancelled()
            return [np.ones(1)]

        def run():
            with context:
                return self.embeddings.share("photo", encode, ENCODING, context)[1]

        task = SimpleNamespace(job=context.job, plan=lambda: ENCODING + REST, run=run)
        return self.scheduler.submit(task)

    def shared(self, futures):
        self.finish.set()
        return sorted(future.result(30) for future in futures)


def test_waiters_hold_no_core_and_none_of_the_encoders_memory():
    clicks = Clicks(5)
    running, held = clicks.scheduler.running, [each.job.held for each in clicks.contexts[1:]]
    assert clicks.shared(clicks.futures) == [False, True, True, True, True]
    assert (len(clicks.runs), running, held) == (1, 1, [REST] * 4)


@pytest.mark.parametrize(("cancelled", "runs"), [(0, 2), (2, 1)])
def test_the_others_survive_a_cancelled_click(cancelled, runs):
    clicks = Clicks(5)
    clicks.contexts[cancelled].cancel(Cancelled("the client left"))
    with pytest.raises(Cancelled):
        clicks.futures.pop(cancelled).result(30)
    assert clicks.shared(clicks.futures) == [False, True, True, True]
    assert clicks.runs == [ENCODING + REST] * runs


@pytest.mark.parametrize("threads", [1, 2])
def test_only_the_first_of_simultaneous_clicks_is_not_cached(serve, tmp_path, threads):
    server = serve(copied("hf-sam", tmp_path / "m"), "--threads", threads)

    def click(x):
        reply = server.segment(photo_of("hf-sam"), points=f"{x},50")
        assert reply.status_code == 200
        return reply.headers.get("x-embedding")

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(click, range(6))).count("cached") == 5
