"""The scheduler and the memory budget, driven directly."""

import threading
from concurrent.futures import wait
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parts.server import wait_for
from segserve.context import RequestContext, run_inline
from segserve.errors import Busy, ClientGone, OverLimit
from segserve.scheduling.fifo_lock import FifoLock
from segserve.scheduling.job import Job
from segserve.scheduling.memory import MemoryBudget
from segserve.scheduling.scheduler import Scheduler
from segserve.system.limits import MB


def make(slots=9, limit=100):
    return Scheduler(slots, MemoryBudget(limit, 0))


def ask(scheduler, size, job=None):
    """A job that wants a slot and this much memory."""
    job = job or Job()
    scheduler.acquire(job, size, slot=True)
    return job


def started(job):
    return job.resumed.done() and not job.error


@dataclass
class Work:
    """A task that runs until it is told to finish."""

    size: int = 1
    job: Job = field(default_factory=Job)
    finish: threading.Event = field(default_factory=threading.Event)

    def plan(self):
        return self.size

    def run(self):
        self.finish.wait()
        return threading.get_ident()


def test_jobs_get_the_slots_in_the_order_that_they_came():
    scheduler = make(slots=1)
    jobs = [ask(scheduler, 1) for _ in range(3)]
    scheduler.close(jobs[0])
    assert [started(job) for job in jobs] == [True, True, False]


def test_job_that_fits_overtakes_but_cannot_starve_one_that_waits():
    scheduler = make()
    first, big, small = ask(scheduler, 50), ask(scheduler, 80), ask(scheduler, 30)
    assert started(small) and not started(big)
    scheduler.close(first)
    late = ask(scheduler, 30)
    assert not started(late)
    scheduler.close(small)
    assert started(big) and not started(late)


def test_job_that_waits_for_an_unread_reply_holds_nobody_back():
    scheduler = make()
    big = Job()
    assert scheduler.try_reserve(Job(), 30)
    ask(scheduler, 80, big)
    assert all(started(ask(scheduler, 30)) for _ in range(2)) and not started(big)


def test_job_that_can_never_fit_is_refused_also_when_a_model_takes_its_room():
    scheduler, model = make(), Work()
    assert isinstance(ask(scheduler, 101).error, OverLimit)
    load, waiting = ask(scheduler, 50), ask(scheduler, 80)
    scheduler.make_resident(load, model.job, 30)
    assert isinstance(waiting.error, OverLimit) and scheduler.capacity == 70
    del model
    assert scheduler.capacity == 100


def test_of_two_jobs_that_wait_for_each_others_memory_the_older_goes_on():
    scheduler = make()
    older, younger = ask(scheduler, 40), ask(scheduler, 40)
    ask(scheduler, 40, younger), ask(scheduler, 40, older)
    assert isinstance(younger.error, Busy)
    scheduler.close(younger)
    assert started(older) and older.held == 80


def test_job_on_a_device_frees_its_core_and_gets_it_back_before_new_work():
    scheduler = make(slots=1)
    first, second, third = (ask(scheduler, 1) for _ in range(3))
    scheduler.leave_core(first)
    assert started(second) and (scheduler.running, scheduler.working) == (1, 2)
    scheduler.return_to_core(first)
    scheduler.close(second)
    assert started(first) and not started(third)


def test_jobs_on_a_device_cannot_starve_one_that_waits_for_memory():
    scheduler = make()
    first, big, small = ask(scheduler, 50), ask(scheduler, 80), ask(scheduler, 30)
    scheduler.leave_core(small)
    scheduler.close(first)
    assert not started(ask(scheduler, 30)) and not started(big)


def test_device_is_taken_in_turn_and_one_that_gives_up_keeps_nobody_waiting():
    lock = FifoLock()
    places = [lock.queued() for _ in range(4)]
    turns = [place.__enter__() for place in places]
    places[1].__exit__(None, None, None)
    assert [turn.is_set() for turn in turns] == [True, False, False, False]
    places[0].__exit__(None, None, None)
    assert [turn.is_set() for turn in turns[2:]] == [True, False]


def test_reservations_add_up():
    context = RequestContext(make(limit=100 * MB))
    for _ in range(3):
        with context.reserving(10 * MB):
            context.reserve(25 * MB)
    assert context.job.held == 75 * MB
    with pytest.raises(OverLimit, match="max_memory_mb"):
        context.reserve(30 * MB)


def test_worker_that_finishes_a_job_goes_on_to_the_next():
    scheduler, first, second = make(slots=1), Work(), Work()
    futures = [scheduler.submit(first)]
    wait_for(lambda: scheduler.running)
    futures.append(scheduler.submit(second))
    wait_for(lambda: scheduler.waiting)
    first.finish.set(), second.finish.set()
    assert futures[0].result(30) == futures[1].result(30)


def test_memory_of_a_closed_job_counts_until_its_work_ends():
    scheduler, work = make(), Work(60)
    future = scheduler.submit(work)
    wait_for(lambda: scheduler.running)
    scheduler.close(work.job)
    assert scheduler.memory.reserved == 60
    work.finish.set()
    future.result(30)
    assert scheduler.memory.reserved == 0


def test_thread_that_cannot_start_costs_one_job_and_no_slot():
    scheduler, lost, next_one = make(slots=1), Work(), Work()
    usual = threading.stack_size(1 << 50)
    try:
        assert isinstance(scheduler.submit(lost).exception(30), Busy)
    finally:
        threading.stack_size(usual)
    scheduler.close(lost.job)
    next_one.finish.set()
    assert scheduler.submit(next_one).result(30) and not scheduler.unfinished


EVENTS = st.tuples(
    st.sampled_from(["wait", "load", "upload", "shrink", "cancel", "close", "model", "submit"]),
    st.integers(0, 5),
    st.integers(0, 110),
)


@settings(max_examples=300)
@given(st.integers(1, 3), st.lists(EVENTS, max_size=40))
def test_no_order_of_events_passes_a_limit_or_leaks_a_slot_or_a_byte(slots, events):
    scheduler, jobs, models, works = make(slots), [Job() for _ in range(6)], [], {}
    for event, index, size in events:
        job = jobs[index]
        idle = not job.resumed or job.resumed.done()
        if event in ("wait", "load") and idle:
            scheduler.acquire(job, size, slot=event == "wait")
        elif event == "upload" and idle:
            scheduler.try_reserve(job, size)
        elif event == "shrink" and idle:
            scheduler.shrink(job, size)
        elif event == "model" and idle:
            models.append(Job())
            scheduler.make_resident(job, models[-1], job.held // 2)
        elif event == "cancel":
            scheduler.cancel(job, ClientGone())
            assert not job.resumed or job.resumed.done()
        elif event == "close":
            scheduler.close(job)
            jobs[index] = Job()
        elif event == "submit":
            work = Work(size)
            works[scheduler.submit(work)] = work
            if index % 2:
                scheduler.cancel(work.job, ClientGone())
            scheduler.close(work.job)
        assert scheduler.running <= slots and scheduler.memory.reserved <= scheduler.capacity
    for work in works.values():
        work.finish.set()
    # Work that ends and is closed must let every job that waits start or be refused.
    while jobs:
        done = wait_for(lambda: [j for j in jobs if not j.resumed or j.resumed.done()], 30)
        for job in done:
            scheduler.close(job)
            jobs.remove(job)
    assert not wait(works, 30).not_done
    models.clear()
    assert (scheduler.running, scheduler.waiting, scheduler.unfinished) == (0, 0, 0)
    assert (scheduler.memory.reserved, scheduler.capacity) == (0, 100)


def test_load_inside_a_request_is_refused_and_never_waits_for_that_requests_memory():
    scheduler = Scheduler(1, MemoryBudget(100 * MB, 0))
    with RequestContext(scheduler) as request, RequestContext(scheduler, waits=False) as load:
        request.reserve(80 * MB)
        load.reserve(10 * MB)
        with pytest.raises(Busy, match="max_memory_mb"):
            load.reserve(20 * MB)


def test_work_on_the_callers_thread_does_not_retry_a_full_device_for_ever():
    def work(context):
        raise Busy("the device is full")

    with pytest.raises(Busy, match="device is full"):
        run_inline(Scheduler(1, MemoryBudget(100 * MB, 0)), work)
