"""Any history of an output folder, against a simple model of what should be in it.

Each photo has one colour, and each model gives a colour one class. So the right result is known
without running anything.
"""

import json
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pytest
import yaml
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from parts.commands import segment
from parts.graphs import Net
from parts.pictures import BLUE, GREEN, RED, decode, encode, flat, put

NAMES = ["a", "b", "c", "sub/a", "sub/d"]
PHOTOS = [encode(flat(color)) for color in (RED, GREEN, BLUE)]
LABELS = [["x", "y", "z"], ["x", "y", "z"], ["z", "x", "y"]]
HAND_MADE = b"somebody's work"
names, colors = st.sampled_from(NAMES), st.integers(0, 2)


def class_of(color, model):
    return (color + model) % 3


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    return [
        Net().mix(4 * np.roll(np.eye(3), n, 0)).save(root / str(n) / "m", labels=LABELS[n])
        for n in range(3)
    ]


class Folder(RuleBasedStateMachine):
    """What a user does to the photos and the folder, whatever the results are."""

    flags = ()

    def __init__(self, models):
        super().__init__()
        self.scratch = TemporaryDirectory()
        self.root, self.models, self.model = Path(self.scratch.name), models, 0
        self.out = self.root / "out"
        self.photos = {}  # Each name's colour, or None for a link that leads nowhere.

    def teardown(self):
        self.scratch.cleanup()

    def photo(self, name):
        return self.root / f"in/{name}.png"

    def segment(self, *flags, ok):
        model = ("--model", self.models[self.model], "--no-optimize")
        return segment(self.root / "in", "-o", self.out, *model, *self.flags, *flags, ok=ok)

    def segment_and_kill(self, renames):
        """Leave the folder as it was just before one of the run's renames."""
        frozen, replace, done = self.root / "frozen", os.replace, []

        def counted(source, target):
            if len(done) == renames:
                shutil.copytree(self.out, frozen)
            done.append(target)
            replace(source, target)

        with patch("os.replace", counted):
            self.segment(ok=None)
        if frozen.exists():
            shutil.rmtree(self.out)
            frozen.rename(self.out)

    @initialize()
    def start(self):
        for color, name in enumerate(["a", "b", "sub/a"]):
            self.save_photo(name, color)

    @rule(name=names, color=colors)
    def save_photo(self, name, color):
        self.photo(name).unlink(missing_ok=True)
        put(self.photo(name), PHOTOS[color])
        self.photos[name] = color

    @rule(name=st.sampled_from(NAMES[1:]))
    def lose_photo(self, name):
        self.photo(name).unlink(missing_ok=True)
        self.photo(name).symlink_to("nowhere")
        self.photos[name] = None

    @rule(old=names, new=names)
    def rename_photo(self, old, new):
        if old in self.photos:
            self.photo(old).rename(self.photo(new))
            self.photos[new] = self.photos.pop(old)

    @rule(model=colors)
    def change_model(self, model):
        self.model = model

    @precondition(lambda self: self.out.exists())
    @rule()
    def copy_folder(self):
        copy = self.out.with_name(self.out.name + "2")
        self.out = shutil.copytree(self.out, copy, copy_function=shutil.copyfile)


class Masks(Folder):
    """Hand-made files stay, and every other photo ends with the mask that it should have."""

    def __init__(self, models):
        super().__init__(models)
        self.made = {}  # Each result's colour and model, or HAND_MADE.
        self.unsure = set()  # A killed run may or may not have recorded these anew.

    @rule(name=names)
    def edit_result(self, name):
        put(self.out / f"{name}.png", HAND_MADE)
        self.made[name] = HAND_MADE

    @rule(name=names)
    def delete_result(self, name):
        (self.out / f"{name}.png").unlink(missing_ok=True)
        self.made.pop(name, None)

    def doable(self, overwrite=False):
        return {
            name: (color, self.model)
            for name, color in self.photos.items()
            if color is not None and (overwrite or self.made.get(name) != HAND_MADE)
        }

    @rule(resume=st.booleans(), overwrite=st.booleans(), shards=st.integers(1, 3))
    def run(self, resume, overwrite, shards):
        wanted = self.doable(overwrite)
        same = {name for name in wanted if resume and self.made.get(name) == wanted[name]}
        flags = ["--skip-existing"] * resume + ["--overwrite"] * overwrite
        said = [self.segment(*flags, "--shard", f"{n}/{shards}", ok=None) for n in range(shards)]
        counts = [text.splitlines()[-1].split() for text in said]
        written = sum(int(words[0]) for words in counts)
        assert len(wanted.keys() - same - self.unsure) <= written
        assert written <= len(wanted.keys() - (same - self.unsure))
        assert sum(int(words[-2]) for words in counts) == len(self.photos) - len(wanted)
        self.made |= wanted
        self.unsure -= wanted.keys()

    @rule(renames=st.integers(0, 6))
    def kill(self, renames):
        self.segment_and_kill(renames)
        for name, new in self.doable().items():
            path, old = self.out / f"{name}.png", self.made.get(name)
            if old and class_of(*old) == class_of(*new):
                self.unsure.add(name)
            elif path.exists() and decode(path.read_bytes())[0, 0] == class_of(*new):
                self.made[name] = new

    @invariant()
    def folder_is_as_in_the_model(self):
        found = {str(p.relative_to(self.out))[:-4]: p.read_bytes() for p in self.out.rglob("*.png")}
        assert found.keys() == self.made.keys()
        for name, made in self.made.items():
            if made == HAND_MADE:
                assert found[name] == HAND_MADE
            else:
                assert (decode(found[name]) == class_of(*made)).all()


class Annotations(Folder):
    """Read through the folder's own list of classes, each entry says what some run found."""

    def __init__(self, models):
        super().__init__(models)
        self.allowed = {name: set() for name in NAMES}

    def wanted(self):
        wanted = {
            name: LABELS[self.model][class_of(color, self.model)]
            for name, color in self.photos.items()
            if color is not None
        }
        for name, label in wanted.items():
            self.allowed[name].add(label)
        return wanted

    @rule(resume=st.booleans())
    def run(self, resume):
        wanted, before = self.wanted(), self.read()
        said = self.segment(*["--skip-existing"] * resume, ok=None)
        after = self.read()
        if "with other classes" in said:
            assert after == before
        elif len(wanted) < len(self.photos):
            assert "failed" in said and " 0 failed" not in said
            assert after.keys() >= before.keys()
        else:
            assert " 0 failed" in said
            self.check_complete(after, wanted)

    @rule(renames=st.integers(0, 12))
    def kill(self, renames):
        self.wanted()
        self.segment_and_kill(renames)

    @invariant()
    def every_entry_was_found_by_a_run(self):
        for name, label in self.read().items():
            assert label in self.allowed[name]


class Coco(Annotations):
    """One file lists exactly the photos."""

    flags = ("--annotations", "coco", "--classes", "0,1,2")

    def read(self):
        if not (self.out / "annotations.json").exists():
            return {}
        coco = json.loads((self.out / "annotations.json").read_bytes())
        images = {image["id"]: image["file_name"][:-4] for image in coco["images"]}
        labels = {category["id"]: category["name"] for category in coco["categories"]}
        assert len(set(images.values())) == len(coco["images"]) == len(coco["annotations"])
        return {images[a["image_id"]]: labels[a["category_id"]] for a in coco["annotations"]}

    def check_complete(self, found, wanted):
        assert found == wanted


class Yolo(Annotations):
    """Each photo has a label file, and a copy beside it."""

    flags = ("--annotations", "yolo", "--classes", "0,1,2")

    def read(self):
        if not (self.out / "data.yaml").exists():
            return {}
        labels = yaml.safe_load((self.out / "data.yaml").read_bytes())["names"]
        files = {name: self.out / f"{name}.txt" for name in NAMES}
        return {n: labels[int(f.read_text().split()[0])] for n, f in files.items() if f.exists()}

    def check_complete(self, found, wanted):
        assert found.items() >= wanted.items()
        for name in wanted:
            assert (self.out / f"{name}.png").read_bytes() == self.photo(name).read_bytes()


@pytest.mark.parametrize("machine", [Masks, Coco, Yolo])
@pytest.mark.parametrize("histories", [3, pytest.param(30, marks=pytest.mark.slow)])
def test_any_history_leaves_the_folder_true(models, machine, histories):
    limits = settings(max_examples=histories, stateful_step_count=25)
    run_state_machine_as_test(lambda: machine(models), settings=limits)
