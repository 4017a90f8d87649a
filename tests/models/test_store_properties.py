"""Any history of a store, held against a simple model of what should answer."""

import itertools
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from parts.registry import Polled, add_version, write_serve
from parts.server import wait_for
from segserve.context import RequestContext
from segserve.errors import NotReady, UnknownModel

PICK = st.integers(0, 3)


class History(RuleBasedStateMachine):
    """Version N gives class N % 3. The shared labels are named after the edit that wrote them."""

    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.road = Path(self.stack.enter_context(tempfile.TemporaryDirectory())) / "road"
        self.versions, self.broken, self.highest = {1, 2}, set(), 2
        self.pinned, self.edit, self.serving = None, 0, 2
        self.loaded_with, self.keeps = {}, {}
        for number in self.versions:
            add_version(self.road, number, number % 3)
        self.write()
        self.store = self.stack.enter_context(Polled(self.road.parent))

    def teardown(self):
        self.stack.close()
        assert self.store.scheduler.memory.reserved == 0

    @property
    def wanted(self):
        return self.pinned or max(self.versions)

    def pick(self, index):
        """Hypothesis favours small numbers, so those are the versions that do not serve."""
        ordered = sorted(self.versions, key=lambda number: (number == self.wanted, -number))
        return ordered[index % len(ordered)]

    def write(self):
        write_serve(self.road, version=self.pinned, labels=[f"{self.edit}-{i}" for i in range(3)])

    def check(self, model):
        number = model.version
        edit = self.keeps.get(number, self.edit)
        if number in self.broken or number not in self.versions:
            edit = self.loaded_with[number]
        assert self.store.answer_of(model) == (number, number % 3, f"{edit}-{number % 3}")
        self.loaded_with[number] = edit

    @rule()
    def add(self):
        self.highest += 1
        self.versions.add(self.highest)
        add_version(self.road, self.highest, self.highest % 3)

    @rule(index=PICK)
    def pin(self, index):
        self.pinned = self.pick(index)
        self.write()

    @rule(index=PICK)
    def pin_and_relabel(self, index):
        number = self.pick(index)
        if not number == self.wanted == self.serving:
            self.keeps = self.loaded_with | self.keeps
        self.keeps.pop(number, None)
        self.pinned = number
        self.edit += 1
        self.write()
        if self.serving in self.versions:
            self.store.settle()
            with self.store.asking(f"road@{self.serving}") as model:
                self.expect(self.serving, model)

    @rule(index=PICK)
    def break_or_repair(self, index):
        number = self.pick(index)
        self.broken ^= {number}
        if number in self.broken:
            (self.road / f"{number}/model.onnx").write_text("cut")
        else:
            add_version(self.road, number, number % 3)

    @precondition(lambda self: len(self.versions) > 1)
    @rule(index=PICK)
    def delete(self, index):
        number = self.pick(index)
        self.versions.remove(number)
        shutil.rmtree(self.road / str(number))
        if self.pinned == number:
            self.pinned = None
            self.write()
        self.store.settle()
        with pytest.raises(UnknownModel):
            self.store.ask(f"road@{number}")

    @rule(index=PICK)
    def request(self, index):
        number = self.pick(index)
        with self.store.asking(f"road@{number}") as model:
            self.expect(number, model)

    @rule(index=PICK)
    def request_while_memory_is_short(self, index):
        number, scheduler = self.pick(index), self.store.scheduler
        self.store.evict_all()
        with RequestContext(scheduler) as others:
            assert scheduler.try_reserve(others.job, int(scheduler.memory.free))
            with self.store.asking(f"road@{number}") as model:
                version = self.store.registry.find(f"road@{number}")[1]
                for _ in range(2):
                    self.store.registry.refresh()
                wait_for(lambda: scheduler.waiting or not version.load)
                others.keep_only(0)
                self.expect(number, model)

    def expect(self, number, model):
        try:
            found = model()
        except NotReady as error:
            assert number in self.broken and "copy it again" in str(error)
        else:
            assert found.version == number
            self.check(found)

    @invariant()
    def the_bare_name_answers_and_no_loaded_version_is_mixed(self):
        self.store.settle()
        with self.store.asking("road") as model:
            serving = model().version
        if self.wanted in self.broken:
            assert serving in (self.serving, self.wanted) and self.store.error("road")
        else:
            assert serving == self.wanted and not self.store.error("road")
        self.serving = serving
        for model in self.store.registry.models:
            self.check(model)


class Fleet(RuleBasedStateMachine):
    """Models on demand. Edit N gives class N % 3, and labels that are named after it."""

    NAME = st.sampled_from("abc")

    def __init__(self):
        super().__init__()
        self.stack = ExitStack()
        self.root = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
        self.edits = itertools.count()
        self.versions, self.broken, self.held, self.recent = {}, set(), {}, []
        for name in ("default", *"abc"):
            self.write(name, 1)
        self.store = self.stack.enter_context(
            Polled(self.root, load="on-demand", default_model="default")
        )
        self.store.settle()

    def teardown(self):
        self.stack.close()
        assert self.store.scheduler.memory.reserved == 0

    def write(self, name, number):
        edit = next(self.edits)
        add_version(self.root / name, number, edit % 3)
        write_serve(self.root / name, labels=[f"{edit}-{i}" for i in range(3)])
        self.versions.setdefault(name, {})[number] = edit
        self.broken.discard(name)

    def answer(self, name, number):
        edit = self.versions[name][number]
        return number, edit % 3, f"{edit}-{edit % 3}"

    def is_idle(self, name):
        return name in self.versions and name not in self.recent

    def used(self, name):
        self.recent = [*(other for other in self.recent if other != name), name]

    @rule(name=NAME)
    def replace_or_restore(self, name):
        if name not in self.recent and len(self.versions.get(name, [1])) == 1:
            self.write(name, 1)
            if name not in self.store.registry.entries:
                self.store.settle()

    @rule(name=NAME)
    def roll_out_and_ask_for_the_outgoing_version(self, name):
        if not self.is_idle(name) or name in self.broken:
            return
        self.store.settle()
        outgoing = max(self.versions[name])
        self.write(name, outgoing + 1)
        with self.store.asking(f"{name}@{outgoing}") as model:
            try:
                assert self.store.answer_of(model()) == self.answer(name, outgoing)
            except NotReady as error:
                assert "of its own" in str(error)
                assert not self.store.registry.entries[name].versions[outgoing].origin
        self.close_all()

    @rule(name=NAME)
    def damage(self, name):
        if self.is_idle(name) and len(self.versions[name]) == 1:
            (self.root / name / "1/model.onnx").write_text("cut")
            self.broken.add(name)

    @rule(name=NAME)
    def delete(self, name):
        if self.is_idle(name):
            shutil.rmtree(self.root / name)
            del self.versions[name]
            with pytest.raises(UnknownModel):
                self.store.ask(name)

    @rule(name=NAME, stays_open=st.booleans())
    def request(self, name, stays_open):
        if name not in self.versions or name in self.held:
            return
        request = self.held[name] = self.stack.enter_context(ExitStack())
        model = request.enter_context(self.store.asking(name))
        if name in self.broken:
            with pytest.raises(NotReady, match="copy it again"):
                model()
        else:
            assert self.store.answer_of(model()) == self.answer(name, max(self.versions[name]))
            self.used(name)
        if name in self.broken or not stays_open:
            self.end_request(name)

    @rule(name=NAME)
    def end_request(self, name):
        if name in self.held:
            self.held.pop(name).close()
            if name in self.recent:
                self.used(name)

    @rule()
    def close_one(self):
        self.store.finish_loads()
        unused = [name for name in self.recent if name not in self.held]
        assert self.store.registry.evict_one() == bool(unused)
        self.recent = [name for name in self.recent if name not in unused[:1]]

    def close_all(self):
        self.store.finish_loads()
        self.store.evict_all()
        self.recent = [name for name in self.recent if name in self.held]

    @rule()
    def poll(self):
        self.store.settle()
        for name, state in self.store.states().items():
            if self.is_idle(name) and name != "default":
                assert state == "idle" or (state == "failed" and name in self.broken)

    @invariant()
    def only_the_default_and_the_recently_used_are_loaded(self):
        assert {model.name for model in self.store.registry.models} == {"default", *self.recent}


TestFleet = Fleet.TestCase
TestFleet.settings = settings(max_examples=8, stateful_step_count=16)
TestHistory = History.TestCase
TestHistory.settings = settings(max_examples=8, stateful_step_count=12)
