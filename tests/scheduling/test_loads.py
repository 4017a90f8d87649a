"""Loads take turns when memory is short, and requests that wait for one are in nobody's way."""

import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from parts import graphs
from parts.pictures import RED, encode, flat
from parts.registry import Polled, add_version, saying
from parts.server import wait_for
from segserve.context import RequestContext
from segserve.errors import Busy
from segserve.models import reloading, watch
from segserve.scheduling.fifo_lock import FifoLock
from segserve.scheduling.job import Job
from segserve.scheduling.memory import MemoryBudget
from segserve.scheduling.scheduler import Scheduler
from segserve.system.limits import MB

FILE = encode(flat(RED))


def test_loads_share_a_turn_until_one_must_be_alone():
    turns = FifoLock()
    places = [turns.queued(alone) for alone in (False, False, True, False, False)]
    events = [place.__enter__() for place in places]
    assert [event.is_set() for event in events] == [True, True, False, False, False]
    for place in places[:2]:
        place.__exit__(None, None, None)
    assert [event.is_set() for event in events[2:]] == [True, False, False]
    places[2].__exit__(None, None, None)
    assert all(event.is_set() for event in events)


def test_loads_that_reserve_midway_under_a_lock_of_their_own_all_end(tmp_path, monkeypatch):
    load_model, hidden = reloading.load_model, threading.Lock()
    together = threading.Barrier(3)

    def greedy_load(*arguments):
        context = arguments[-1]
        with context.reserving(100 * MB):
            if not context.job.waits:
                together.wait(60)
            with hidden, context.reserving(200 * MB):
                pass
        return load_model(*arguments)

    for number in range(4):
        add_version(tmp_path / "m", number, 0)
    with Polled(tmp_path, memory_mb=400) as polled, ThreadPoolExecutor() as threads:
        polled.settle()
        monkeypatch.setattr(reloading, "load_model", greedy_load)
        entry, _ = polled.registry.find("m")
        monkeypatch.setattr(watch, "is_quiet", lambda stats: True)

        def load(number):
            with polled.registry.using(entry, str(number)) as lease:
                lease.settled.result(60)
                return entry.state_of(entry.versions[number])

        assert list(threads.map(load, range(3))) == ["ready"] * 3


def test_load_that_waits_for_requests_has_not_failed(tmp_path):
    saying(1).save(tmp_path / "m")
    with Polled(tmp_path) as polled, RequestContext(polled.scheduler) as request:
        request.reserve(int(polled.scheduler.capacity))
        polled.registry.refresh()
        wait_for(lambda: polled.scheduler.waiting)
        assert polled.registry.entries["m"].state == "loading"
        request.keep_only(0)
        polled.finish_loads()
        assert polled.ask("m")[1] == 1


@pytest.mark.slow
def test_model_that_cannot_fit_beside_the_others_says_so_and_loads_once_they_go(tmp_path):
    first = graphs.heavy(10).save(tmp_path / "m00")
    for number in range(1, 12):
        shutil.copytree(first, tmp_path / f"m{number:02}")
    with Polled(tmp_path, memory_mb=140, default_model="m11") as polled:
        polled.settle()
        entries = polled.registry.entries
        failed = [name for name, entry in entries.items() if entry.state != "ready"]
        assert 0 < len(failed) < 11 and "m11" not in failed
        for name in failed:
            assert "models that are loaded" in polled.error(name)
            assert "tile" not in polled.error(name)
            entries[name].wanted.retry_at = float("inf")
        for name in entries.keys() - {failed[0]}:
            shutil.rmtree(tmp_path / name)
        polled.settle()
        assert entries[failed[0]].state == "ready"


def test_parked_jobs_give_up_their_memory_only_to_work_that_cannot_do_without():
    scheduler = Scheduler(1, MemoryBudget(100, 0))
    older, younger, running, load = Job(), Job(), Job(), Job()
    for job in (older, younger, running):
        assert scheduler.try_reserve(job, 30)
    scheduler.park(older), scheduler.park(younger)
    granted = scheduler.acquire(load, 40)
    scheduler.close(running)
    assert granted.done() and not (older.error or younger.error)
    granted = scheduler.acquire(load, 20)
    assert isinstance(younger.error, Busy) and younger.resumed.done() and not older.error
    scheduler.close(younger)
    assert granted.done() and load.held == 60


def test_forms_that_wait_for_a_version_take_no_slot_and_leave_with_their_clients(serve, tmp_path):
    for number in (1, 2):
        add_version(tmp_path / "road", number, number)
    saying(0).save(tmp_path / "other")
    graphs.endless().save(tmp_path / "road/1")
    server = serve(tmp_path, "--threads", 1, "--max-queue", 2)
    form = {"files": {"image": FILE}, "data": {"model": "road@1"}}
    request = server.http.build_request("POST", "/segment", **form)
    head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
    clients = []
    for _ in range(8):
        clients.append(socket.create_connection(("127.0.0.1", server.port), timeout=60))
        clients[-1].sendall(f"POST /segment HTTP/1.1\r\n{head}\r\n".encode() + request.read())
        for name in ("road", "other"):
            assert server.segment(FILE, name).status_code == 200
    wait_for(lambda: server.metric("segserve_queue_depth") == 0)
    for client in clients[1:]:
        client.close()
    wait_for(lambda: server.metric("segserve_requests_total", status="499") == 7)
    saying(1).save(tmp_path / "road/1")
    with clients[0]:
        assert clients[0].recv(100).startswith(b"HTTP/1.1 200")
