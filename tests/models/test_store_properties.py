"""Any history of a store, held against a simple model of what should answer."""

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


TestHistory = History.TestCase
TestHistory.settings = settings(max_examples=8, stateful_step_count=12)
