"""With load=on-demand, a model is idle until a request names it, and is closed when memory is short."""

import os
import shutil
import threading
import weakref
from contextlib import ExitStack

import pytest

from parts.graphs import NORMALIZE, resize
from parts.registry import Polled, add_version, saying, write_serve
from parts.server import wait_for
from segserve.context import RequestContext
from segserve.errors import Busy, NotReady, OverLimit, UnknownModel
from segserve.models import reloading, watch
from segserve.system.limits import MB

OLD, NEW = ["road", "car", "person"], ["road", "person", "car"]


def on_demand(store, **settings):
    return Polled(store, load="on-demand", **settings)


@pytest.fixture
def store(tmp_path):
    """Each model gives another class, and calls it by the model's own name."""
    for answer, name in enumerate("abc"):
        saying(answer).save(tmp_path / name, labels=[f"{name}{i}" for i in range(3)])
    return tmp_path


@pytest.fixture
def polled(store):
    with on_demand(store) as running:
        running.settle()
        yield running


@pytest.fixture
def loads(monkeypatch):
    """The names of the models whose loads have begun. Clearing `go` holds them back."""

    class Loads(list):
        go = threading.Event()

    def load(location, *arguments):
        begun.append(location.name)
        while not begun.go.wait(0.01):
            arguments[-1].check_cancelled()
        return load_model(location, *arguments)

    begun, load_model = Loads(), reloading.load_model
    begun.go.set()
    monkeypatch.setattr(reloading, "load_model", load)
    return begun


def loaded(polled):
    return "".join(model.name for model in polled.registry.models)


def ask_for_memory(polled, context, beyond=1):
    """Wait for a little more than is free."""
    polled.finish_loads()
    return polled.scheduler.acquire(context.job, int(polled.scheduler.memory.free) + beyond)


@pytest.mark.parametrize(
    ("settings", "staying"),
    [
        ({}, ""),
        ({"default_model": "b"}, "b"),
        ({"default_model": "b@1", "required_models": "c"}, "bc"),
        ({"required_models": "all"}, "abc"),
    ],
)
def test_only_the_default_and_the_required_load_at_the_start_and_stay(store, settings, staying):
    with on_demand(store, **settings) as polled:
        polled.settle()
        assert polled.states() == {name: "ready" if name in staying else "idle" for name in "abc"}
        assert polled.registry.can_serve and not polled.registry.unready()
        assert [polled.ask(name)[1:] for name in "abc"] == [(0, "a0"), (1, "b1"), (2, "c2")]
        polled.evict_all()
        polled.settle()
        assert loaded(polled) == staying


def test_only_model_is_the_default_and_stays_until_a_second_comes(tmp_path):
    saying(1).save(tmp_path / "a")
    with on_demand(tmp_path) as polled:
        polled.settle()
        polled.evict_all()
        assert polled.states() == {"a": "ready"} and polled.ask(None)[1] == 1
        saying(2).save(tmp_path / "b")
        polled.settle()
        polled.evict_all()
        assert polled.states() == {"a": "idle", "b": "idle"}


@pytest.mark.parametrize("linked", [False, True])
def test_calls_to_the_file_system_do_not_grow_with_the_store(tmp_path, monkeypatch, linked):
    monkeypatch.setattr(watch, "_QUIET_SECONDS", 0)
    source, calls = saying(0).save(tmp_path / "source"), []

    def counting(function):
        return lambda *arguments, **named: calls.append(0) or function(*arguments, **named)

    def cost(count):
        (root := tmp_path / str(count)).mkdir()
        for number in range(count):
            if linked:
                (root / f"m{number}").symlink_to(source)
            else:
                shutil.copytree(source, root / f"m{number}", copy_function=os.link)
        with monkeypatch.context() as patch:
            for name in ("stat", "lstat", "listdir", "scandir"):
                patch.setattr(os, name, counting(getattr(os, name)))
            calls.clear()
            with on_demand(root) as polled:
                for _ in range(4):
                    polled.registry.refresh()
        assert list(polled.states().values()) == ["idle"] * count
        return len(calls)

    assert 0 < cost(1000) == cost(50)


def test_least_recently_used_is_closed_and_its_memory_comes_back(polled):
    for name in "abca":
        polled.ask(name)
    polled.finish_loads()
    network = weakref.ref(polled.registry.entries["b"].model.predictor.network)
    with RequestContext(polled.scheduler) as request:
        assert ask_for_memory(polled, request).done() and not request.job.error
    assert loaded(polled) == "ac" and network() is None
    polled.evict_all()
    assert polled.scheduler.capacity == 4096 * MB and polled.ask("b") == (1, 1, "b1")


def test_requests_share_one_load_and_hold_no_memory_while_they_wait(polled, loads):
    loads.go.clear()
    with ExitStack() as stack:
        waiting = [stack.enter_context(polled.asking(name)) for name in ("a", "a@1", "a")]
        wait_for(lambda: loads or polled.registry.refresh())
        assert polled.states()["a"] == "loading"
        loads.go.set()
        assert len({id(model()) for model in waiting}) == 1 and loads == ["a"]


def test_work_waits_for_a_model_in_use_whose_new_requests_cannot_starve_it(polled):
    with RequestContext(polled.scheduler) as large, ExitStack() as later:
        with polled.asking("a") as first:
            first()
            granted = ask_for_memory(polled, large)
            polled.registry.refresh()
            second = later.enter_context(polled.asking("a"))
            assert not granted.done() and polled.answer_of(first())[2] == "a0"
        granted.result(60)
        assert not large.job.error and not loaded(polled)
        large.close()
        assert polled.answer_of(second())[2] == "a0"


def test_work_does_not_wait_for_a_stream_nor_for_its_own_model(polled):
    with polled.asking("a") as model:
        model()
        with RequestContext(polled.scheduler) as own:
            own.job.model = "a@1"
            assert ask_for_memory(polled, own).done() and isinstance(own.job.error, OverLimit)
        polled.registry.entries["a"].leases[0].is_streaming = True
        with RequestContext(polled.scheduler) as other:
            assert ask_for_memory(polled, other).done() and isinstance(other.job.error, Busy)
        assert loaded(polled) == "a"


def test_of_two_requests_that_each_need_the_others_model_closed_one_gives_way(polled):
    with polled.asking("a") as a, RequestContext(polled.scheduler) as older:
        a()
        with polled.asking("b") as b, RequestContext(polled.scheduler) as younger:
            b()
            older.job.model, younger.job.model = "a@1", "b@1"
            granted = ask_for_memory(polled, older)
            assert ask_for_memory(polled, younger).done() and isinstance(younger.job.error, Busy)
        granted.result(60)
        assert not older.job.error and loaded(polled) == "a"


def test_load_whose_requests_have_left_is_skipped_and_the_line_is_bounded(
    store, loads, monkeypatch
):
    monkeypatch.setattr(reloading, "_MOST_ON_REQUEST", 1)
    loads.go.clear()
    with on_demand(store, max_queue=1) as polled, polled.asking("a") as model:
        wait_for(lambda: loads or polled.registry.refresh())
        with polled.asking("b"), pytest.raises(Busy, match="max_queue"):
            polled.registry.refresh(), polled.registry.refresh()
            assert polled.registry.entries["b"].wanted.load
            polled.ask("c")
        loads.go.set()
        model()
        polled.settle()
        assert loads == ["a"] and polled.states()["b"] == "idle"


def test_loads_go_one_by_one_once_memory_has_been_short(polled, loads):
    polled.ask("c")
    polled.finish_loads()
    polled.evict_all()
    loads.go.clear()
    with polled.asking("a") as a, polled.asking("b") as b:
        wait_for(lambda: len(loads) > 1 or polled.registry.refresh())
        wait_for(lambda: polled.registry._loader._lining_up.locked() or polled.registry.refresh())
        assert len(loads) == 2
        loads.go.set()
        assert (a().name, b().name) == ("a", "b")


def test_stopping_server_loads_for_its_last_requests_and_for_nothing_else(
    polled, loads, monkeypatch
):
    monkeypatch.setattr(watch, "_QUIET_SECONDS", 0)
    polled.registry.stop()
    assert polled.ask("a")[2] == "a0"
    loads.go.clear()
    with polled.asking("b"):
        wait_for(lambda: "b" in loads)
    polled.finish_loads()
    assert polled.states()["b"] == "idle"


@pytest.mark.parametrize("file", ["model.onnx", "serve.yaml"])
@pytest.mark.parametrize("watching", [True, False])
def test_broken_model_fails_alone_is_not_tried_again_and_recovers(store, file, watching):
    whole = (store / "a" / file).read_bytes()
    (store / "a" / file).write_text("[cut")
    with on_demand(store, watch=watching) as polled:
        for attempt in range(3):
            with pytest.raises(NotReady, match=f"failed to load.*{file}"):
                polled.ask("a")
            version = polled.registry.entries["a"].versions[1]
            assert not attempt or version.retry_at == float("inf")
            version.retry_at = float("inf")
        assert polled.states()["a"] == "failed" and polled.ask("b")[2] == "b1"
        (store / "a" / file).write_bytes(whole)
        polled.settle()
        assert polled.states()["a"] == "idle" and polled.ask("a")[2] == "a0"


def test_request_between_new_labels_and_new_weights_waits_for_both(store, polled, monkeypatch):
    monkeypatch.setattr(watch, "_QUIET_SECONDS", 3600)
    polled.ask("b")
    polled.evict_all()
    write_serve(store / "b", labels=NEW)
    with polled.asking("b") as model:
        polled.registry._errands.submit(lambda: None).result()
        polled.registry.refresh()
        polled.finish_loads()
        assert not loaded(polled)
        add_version(store / "next", 1, 2)
        (store / "next/1/model.onnx").replace(store / "b/model.onnx")
        assert polled.answer_of(model()) == (1, 2, "car")


def test_request_finds_what_no_poll_has_seen(store, polled, monkeypatch):
    monkeypatch.setattr(watch, "_QUIET_SECONDS", 0)
    add_version(store / "a", 2, 1)
    entry = polled.registry.entries["a"]
    for number in ("2", None):
        with polled.registry.using(entry, number) as lease:
            lease.settled.result(60)
            assert polled.answer_of(lease.model) == (2, 1, "a1")


def test_deleted_while_idle(store, polled):
    polled.ask("a")
    polled.evict_all()
    shutil.rmtree(store / "a")
    with pytest.raises(UnknownModel):
        polled.ask("a")
    with pytest.raises(UnknownModel, match="the versions are: 1"):
        polled.ask("b@2")


def test_half_copied_config_is_refused_after_a_close_too(store, polled):
    saying(0).save(store / "a", [resize(8, 8), NORMALIZE])
    polled.ask("a")
    polled.evict_all()
    saying(0).save(store / "a", [resize(8, 8)])
    with pytest.raises(NotReady, match="half copied"):
        polled.ask("a")


def roll_out(road):
    add_version(road, 2, 2)
    write_serve(road, labels=NEW)


@pytest.fixture
def road(store):
    add_version(store / "road", 1, 1)
    write_serve(store / "road", labels=OLD)
    return store / "road"


def test_rollout_while_idle_leaves_the_outgoing_version_its_labels(road, polled):
    polled.ask("road")
    polled.evict_all()
    roll_out(road)
    assert (polled.ask("road@1"), polled.ask("road")) == ((1, 1, "car"), (2, 2, "car"))


def test_closed_version_goes_on_serving_while_the_next_one_fails(road, polled):
    polled.ask("road")
    polled.evict_all()
    roll_out(road)
    (road / "2/model.onnx").write_text("cut")
    assert polled.ask("road") == (1, 1, "car") and polled.error("road")
    polled.evict_all()
    assert polled.states()["road"] == "idle" and polled.error("road")
    add_version(road, 2, 2)
    assert polled.ask("road") == (2, 2, "car")


def test_version_that_was_tried_under_the_old_labels_never_serves_with_them(road, store):
    add_version(road, 2, 2)
    write_serve(road, version=1, labels=OLD)
    with on_demand(store) as polled:
        assert polled.ask("road@2") == (2, 2, "person")
        write_serve(road, version=2, labels=NEW)
        assert polled.ask("road") == (2, 2, "car")


@pytest.mark.parametrize("was_read", [True, False])
def test_version_that_never_loaded_is_not_given_the_labels_of_the_next(road, store, was_read):
    moment = road / "serve.yaml"
    with on_demand(store) as polled:
        if was_read:
            polled.settle()
        # A file's clock ticks more coarsely than the server's.
        began = polled.registry._poller._began
        wait_for(lambda: moment.touch() or moment.stat().st_mtime > began)
        roll_out(road)
        assert polled.ask("road") == (2, 2, "car")
        with pytest.raises(NotReady, match=r"give version 1 a serve\.yaml of its own"):
            polled.ask("road@1")
        write_serve(road / "1", labels=OLD)
        assert polled.ask("road@1") == (1, 1, "car")


def test_pinning_while_idle_and_editing_in_place_refuse_nothing(road, store):
    add_version(road, 2, 2)
    with on_demand(store) as polled:
        polled.settle()
        write_serve(road, labels=[*"xyz"])
        polled.settle()
        write_serve(road, version=1, labels=[*"xyz"])
        assert (polled.ask("road"), polled.ask("road@2")) == ((1, 1, "y"), (2, 2, "z"))


@pytest.mark.parametrize(
    ("before", "after", "name"),
    [({"labels": OLD}, {"labels": OLD}, "car"), (None, {}, "1"), ({"labels": OLD}, {}, None)],
)
def test_pin_before_the_folder_was_first_read_can_be_rolled_back(road, store, before, after, name):
    add_version(road, 2, 2)
    if not before:
        (road / "serve.yaml").unlink()
    with on_demand(store) as polled:
        poller = polled.registry._poller
        poller.note_first_settings()
        write_serve(road, version=2, **after)
        moment = road / "serve.yaml"
        wait_for(lambda: moment.touch() or moment.stat().st_mtime > poller._began)
        assert polled.ask("road")[0] == 2
        write_serve(road, version=1, **after)
        polled.settle()
        if name:
            assert polled.ask("road") == (1, 1, name)
        else:
            assert "serve.yaml was changed" in polled.error("road")
