"""How much work a load does, and that what it remembers on disk can only save time."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest

import segserve
from parts import PORTRAIT, ROOT, graphs, weighty
from parts.graphs import NORMALIZE, Net, resize
from parts.inside import loaded
from segserve.errors import ModelError
from segserve.library import Segmenter
from segserve.models.store import open_model
from segserve.runtime import outcomes, session
from segserve.runtime.optimize import optimizer
from segserve.runtime.providers import CPU
from segserve.scheduling.memory import MemoryBudget
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.system import disk_cache

FIXTURES = ROOT / "tests/fixtures"
PHOTO = PORTRAIT / "astronaut.jpg"
CLICK = {"points": [(200, 150)]}


@pytest.fixture
def work_done(monkeypatch):
    """A list that gets "open" for each session, and the first input's shape for each run."""
    session._share_one_arena()
    done = []
    opening, running = ort.InferenceSession.__init__, ort.InferenceSession.run

    def opened(*arguments, **named):
        done.append("open")
        opening(*arguments, **named)

    def run(self, outputs, feed, options):
        if not options.terminate:
            done.append(next(iter(feed.values())).shape)
        return running(self, outputs, feed, options)

    monkeypatch.setattr(ort.InferenceSession, "__init__", opened)
    monkeypatch.setattr(ort.InferenceSession, "run", run)
    return done


def for_one_request(folder, memory=2**40):
    settings = Settings.read(threads=2)
    scheduler = Scheduler(2, MemoryBudget(memory, 0))
    model = open_model(str(folder), settings, CPU, scheduler, one_request=True)
    return Segmenter(model, settings, scheduler)


def entries(cache_home):
    return sorted(path for path in cache_home.rglob("*") if path.is_file())


def cropping(folder):
    """Only marks show where this graph's output lies."""
    return Net().mix().then("Slice", [3, 9], [-11, -2], [2, 3]).save(folder)


def two_layers(folder):
    """The optimiser merges the layers, and the weights of the result are held apart."""
    rng = np.random.default_rng(0)
    net = Net((1, 3, 32, 32)).mix(rng.normal(size=(64, 3))).then("Relu")
    return net.mix(rng.normal(size=(64, 64))).mix(rng.normal(size=(32, 64))).save(folder)


def test_first_load_of_a_fixed_graph_opens_few_sessions_and_the_next_only_one(tmp_path, work_done):
    for_one_request(two_layers(tmp_path))
    assert 1 < work_done.count("open") <= 4
    work_done.clear()
    for_one_request(tmp_path).segment(PHOTO)
    assert work_done == ["open", (1, 3, 32, 32)]


def test_encoder_of_a_fixed_size_first_runs_on_the_users_photo(work_done):
    model = for_one_request(FIXTURES / "hf-sam")
    # Three runs of the nodes ahead of its first layer show how it scales pixels.
    assert work_done.count((1, 3, 256, 256)) == 3
    model.segment(PHOTO, **CLICK)
    assert work_done.count((1, 3, 256, 256)) == 4


@pytest.mark.parametrize("load", [for_one_request, segserve.load])
@pytest.mark.parametrize("scale", [1, 20])
def test_size_that_the_graph_cannot_run_is_named_with_its_fix(tmp_path, load, scale):
    """The larger network is not timed at load, so only a request can find the fault."""
    graphs.squares_only().save(tmp_path, [resize(97 * scale, 61 * scale), NORMALIZE])
    with pytest.raises(ModelError, match=f"its {97 * scale}x{61 * scale} input.*check the sizes"):
        load(tmp_path).segment(PHOTO)


@pytest.mark.parametrize("load", [for_one_request, segserve.load])
def test_missing_label_is_refused_though_the_photo_has_only_the_first_class(tmp_path, load):
    graphs.labels_only().save(tmp_path, labels=["green", "blue"])
    red = np.full((8, 8, 3), (255, 0, 0), np.uint8)
    with pytest.raises(ModelError, match=r"ids from 0 to 2.*list every class"):
        load(tmp_path).segment(red)


@pytest.mark.parametrize(
    ("source", "options"),
    [
        (PORTRAIT, {"output": "probabilities"}),
        (cropping, {"output": "probabilities"}),
        (two_layers, {"output": "probabilities"}),
        (FIXTURES / "yolo-seg", {}),
        (FIXTURES / "hf-sam", CLICK),
    ],
)
def test_remembered_load_runs_no_trial_and_gives_the_same_bits(
    tmp_path, work_done, source, options
):
    folder = source(tmp_path) if callable(source) else source
    first = for_one_request(folder)
    work_done.clear()
    second = for_one_request(folder)
    predictor = second._model.predictor
    warm_up = [(1, 3, *predictor.network.known_size.shape)] if predictor.task == "instance" else []
    assert work_done == ["open"] * len(predictor.networks) + warm_up
    assert first._model.describe() == second._model.describe()
    ours, theirs = first.segment(PHOTO, **options), second.segment(PHOTO, **options)
    assert np.array_equal(ours.mask, theirs.mask)
    assert np.array_equal(ours.probabilities, theirs.probabilities)


def test_load_that_is_short_of_memory_leaves_nothing_that_would_take_the_next_further(
    tmp_path, cache_home
):
    Net().mix(np.ones((2048, 3))).then("Relu").mix(np.ones((3, 2048))).save(tmp_path)
    with pytest.raises(ModelError, match="max_memory_mb"):
        for_one_request(tmp_path, memory=40 * 2**20)
    assert (cache_home / "segserve").exists() and not entries(cache_home)


def always(value, folder):
    """One channel of this value, which lies in a large weight. It is a probability or a logit."""
    net = Net().mix(np.zeros((2048, 3)), np.ones(2048)).mix(np.full((1, 2048), value / 2048))
    return net.save(folder, [resize(8, 8), NORMALIZE])


@pytest.mark.parametrize("name", ["model.onnx", "weights.bin"])
def test_weights_that_change_with_the_same_size_and_time_are_tried_anew(tmp_path, name):
    folder, other = always(0.75, tmp_path / "model"), always(-2, tmp_path / "other")
    if name == "weights.bin":
        weighty.with_external_weights(folder)
        weighty.with_external_weights(other)
    assert for_one_request(folder)._model.findings["scores"] == "probability"
    before = (folder / name).stat()
    shutil.copyfile(other / name, folder / name)
    os.utime(folder / name, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (folder / name).stat().st_size == before.st_size
    result = for_one_request(folder).segment(PHOTO, output="probabilities")
    assert np.allclose(result.probabilities[1], 1 / (1 + np.exp(2)), atol=1e-4)


def test_rewrite_that_passed_before_is_dropped_once_it_gives_other_weights(tmp_path, monkeypatch):
    def scaling_by(factor):
        def apply(graph):
            last = list(graph.nodes("Conv"))[-1]
            graph.set_input(last, 1, graph.operand(factor * graph.constant(last.inputs[1])))
            return 1

        monkeypatch.setattr(
            optimizer, "_rewrites_for", lambda *_: (optimizer.Rewrite("scaled", apply),)
        )
        return loaded(tmp_path).findings

    two_layers(tmp_path)
    assert scaling_by(1)["rewrites"] == ["scaled (1)"]
    findings = scaling_by(2)
    assert not findings["rewrites"] and "scores differ" in findings["notes"][0]


def test_graph_that_equalled_one_original_is_compared_again_with_another(tmp_path, monkeypatch):
    def apply(graph):
        (conv,) = graph.nodes("Conv")
        graph.set_input(conv, 1, graph.operand(np.eye(3)[:, :, None, None]))
        return 1

    monkeypatch.setattr(optimizer, "_rewrites_for", lambda *_: (optimizer.Rewrite("eye", apply),))
    assert loaded(Net().mix(np.eye(3)).save(tmp_path)).findings["rewrites"] == ["eye (1)"]
    assert loaded(Net().mix(-np.eye(3)).save(tmp_path)).findings["rewrites"] == []


def test_other_code_or_switches_do_not_share_outcomes(tmp_path, monkeypatch):
    model = Net().mix().model()
    monkeypatch.setattr(outcomes, "_PACKAGE", tmp_path)
    monkeypatch.setattr(outcomes, "_environment", outcomes._environment.__wrapped__)
    keys = []
    for text in ("a = 1", "a = 1", "a = 2"):
        (tmp_path / "module.py").write_text(text)
        os.utime(tmp_path / "module.py", (0, 0))
        keys.append(outcomes.key_of_graph(model, ""))
    monkeypatch.setenv("ORT_DISABLE_FLASH_ATTENTION", "changed")
    keys.append(outcomes.key_of_graph(model, ""))
    monkeypatch.setattr(ort, "__version__", "0")
    keys.append(outcomes.key_of_graph(model, ""))
    assert keys[0] == keys[1] and len(set(keys)) == 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[:-1],
        lambda own, other: own[:-1] + bytes([own[-1] ^ 0x40]),
        lambda own, other: own + b"more",
        lambda own, other: other,
    ],
)
def test_damaged_entries_only_cost_the_work_again(tmp_path, cache_home, work_done, damage):
    wanted = for_one_request(cropping(tmp_path)).segment(PHOTO).mask
    uncached = work_done.copy()
    paths = entries(cache_home)
    contents = [path.read_bytes() for path in paths]
    for index, path in enumerate(paths):
        path.write_bytes(damage(contents[index], contents[index - 1]))
    work_done.clear()
    assert np.array_equal(for_one_request(tmp_path).segment(PHOTO).mask, wanted)
    assert work_done == uncached
    assert [path.read_bytes() for path in paths] == contents


def test_cache_that_cannot_be_written_is_no_fault(tmp_path, cache_home):
    (cache_home / "segserve").write_text("a file in the way")
    red = np.full((40, 40, 3), (255, 0, 0), np.uint8)
    assert not for_one_request(cropping(tmp_path)).segment(red).mask.any()
    assert entries(cache_home) == [cache_home / "segserve"]


def test_requests_leave_nothing_in_the_cache(cache_home):
    model = segserve.load(PORTRAIT)
    before = entries(cache_home)
    model.segment(PHOTO)
    assert before and entries(cache_home) == before


def test_arrays_come_back_as_they_were_kept():
    arrays = [
        np.array(7),
        np.zeros((0, 4), np.float32),
        np.array([True, False, True]),
        np.array([[np.nan, 1], [2, -np.inf]], np.float16).T,
    ]
    outcomes.keep(b"key", arrays)
    for ours, theirs in zip(outcomes.recall(b"key"), arrays, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    outcomes.keep(b"text", [np.array(["a"], object)])
    assert outcomes.recall(b"text") is None


@pytest.mark.parametrize(("length", "kept"), [(10, 4), (300, 3)])
def test_cache_is_bounded_and_keeps_what_was_used_last(cache_home, monkeypatch, length, kept):
    monkeypatch.setattr(disk_cache, "_FOLDER_BYTES", 1000)
    monkeypatch.setattr(disk_cache, "_FOLDER_FILES", 4)
    keys = [bytes([0, number]) for number in range(9)]
    for number, key in enumerate(keys):
        disk_cache.write(key, bytes(length))
        os.utime(disk_cache._path(key), (number, number))
        assert disk_cache.read(keys[0])
    assert [path.name for path in entries(cache_home)] == [
        key.hex() for key in (keys[0], *keys[1 - kept :])
    ]


def test_readers_see_whole_entries_while_others_write_and_evict(monkeypatch):
    monkeypatch.setattr(disk_cache, "_FOLDER_FILES", 6)

    def write_and_read(number):
        key = bytes([0, number % 9])
        disk_cache.write(key, key * 50_000)
        return disk_cache.read(key) in (None, key * 50_000)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(write_and_read, range(200)))


@pytest.mark.parametrize("value", ["", "relative"])
def test_cache_is_in_the_home_unless_an_absolute_folder_is_named(tmp_path, monkeypatch, value):
    monkeypatch.setenv("XDG_CACHE_HOME", value)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    disk_cache.write(b"\xab", b"content")
    assert entries(tmp_path) == [tmp_path / ".cache/segserve/a/ab"]
