"""segserve.load."""

import doctest
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import segserve
from parts import GOLDEN, graphs
from parts.pictures import flag
from segserve import library
from segserve.errors import Busy
from segserve.options import Options
from segserve.system.built_in import SAMPLE_PHOTO

PHOTO, MODEL = GOLDEN / "images/chelsea.png", GOLDEN / "models/fixed_resize"


@pytest.fixture(scope="module")
def model():
    return segserve.load(MODEL)


def public_names():
    members = [name for name in vars(segserve.Segmenter) if not name.startswith("_")]
    return {
        "segserve": segserve,
        **{name: getattr(segserve, name) for name in segserve.__all__},
        **{name: getattr(segserve.Segmenter, name) for name in members},
    }


@pytest.mark.parametrize("name", public_names())
def test_each_public_name_has_an_example_that_holds(name, tmp_path, monkeypatch):
    shutil.copy(SAMPLE_PHOTO, tmp_path / "photo.jpg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SEGSERVE_OPTIMIZE", "false")  # The model then loads sooner.
    text = public_names()[name].__doc__
    examples = doctest.DocTestParser().get_doctest(text, {"segserve": segserve}, name, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(examples)
    assert attempted and not failed


def test_path_bytes_and_array_give_the_mask_of_http(server, model):
    wanted, pixels = server.result(PHOTO.read_bytes(), MODEL.name), np.array(Image.open(PHOTO))
    for image in (PHOTO, str(PHOTO), PHOTO.read_bytes(), pixels, np.asfortranarray(pixels)):
        assert np.array_equal(model.segment(image).mask, wanted)


@pytest.mark.parametrize("output", ["probabilities", "confidence", "overlay", "cutout", "polygons"])
def test_each_output_is_that_of_http(server, model, output):
    form = {"format": "npy"} if output in ("probabilities", "confidence") else {}
    wanted = server.result(PHOTO.read_bytes(), MODEL.name, output=output, classes="2,1", **form)
    assert np.array_equal(
        getattr(model.segment(PHOTO, output=output, classes=np.array([2, 1])), output), wanted
    )


@pytest.mark.parametrize("classes", [None, "blue", ["blue", "green"]])
@pytest.mark.parametrize(
    "output", ["mask", "probabilities", "overlay", "cutout", "polygons", "regions"]
)
def test_mask_holds_class_ids_whatever_the_output_and_the_chosen_classes(store, output, classes):
    image, ids = flag()
    result = segserve.load(store / "rgb").segment(image, output=output, classes=classes)
    assert np.array_equal(result.mask, ids)
    assert [item.name for item in result.classes] == ["red", "green", "blue"]

    result = segserve.load(store / "multi").segment(image, output=output, classes=classes)
    assert np.array_equal(result.mask, [ids == index for index in range(3)])
    assert [item.name for item in result.classes] == ["red", "green", "blue"]


def test_model_that_the_server_would_refuse_is_refused_at_load(tmp_path):
    graphs.labels_only().save(tmp_path / "short", labels=["only"])
    with pytest.raises(segserve.SegserveError, match="labels") as caught:
        segserve.load(tmp_path / "short")
    assert caught.value.code == "model_failed"


@pytest.mark.parametrize(
    ("given", "plain"),
    [
        ({"boxes": [np.array([1, 2, 3, 4]), np.array([5, 6, 7, 8])]}, "1,2,3,4,5,6,7,8"),
        ({"points": ((np.int64(1), np.float32(2.5)),)}, "1,2.5"),
        ({"classes": [np.uint8(2), np.str_("red")]}, "2,red"),
        ({"page": np.int64(2)}, "2"),
    ],
)
def test_numpy_values_are_options_at_any_depth(given, plain):
    assert library._options(given) == Options.read((name, plain) for name in given)


def test_limit_on_images_does_not_apply_to_the_warm_up(store):
    image, ids = flag(24, 24)
    model = segserve.load(store / "rgb", max_megapixels=0.001)
    assert np.array_equal(model.segment(image).mask, ids)


def test_mistakes_raise_one_error_type(model):
    for image, options in (
        (np.zeros((4, 4, 3)), {}),
        (b"text", {}),
        (Image.open(PHOTO).convert("CMYK"), {}),
        (PHOTO, {"format": "png"}),
        (PHOTO, {"tiel": 1}),
    ):
        with pytest.raises(segserve.SegserveError):
            model.segment(image, **options)


def test_errors_and_results_can_cross_to_another_process(model):
    with pytest.raises(segserve.SegserveError) as caught:
        segserve.load(MODEL, max_megapixels=0.1).segment(PHOTO)
    for error in (caught.value, Busy("later", 7)):
        twin = pickle.loads(pickle.dumps(error))
        assert (type(twin), str(twin), vars(twin)) == (type(error), str(error), vars(error))
    assert pickle.loads(pickle.dumps(model.segment(PHOTO))).mask.shape == (300, 451)


def test_child_of_fork_is_not_held_up_by_its_parents_work(tmp_path):
    program = """
import multiprocessing, sys, numpy, segserve
from segserve.context import RequestContext
model = segserve.load(sys.argv[1], max_memory_mb=500, threads=1)
busy = RequestContext(model._scheduler)
busy.reserve(int(busy.reservable))
photo = numpy.zeros((300, 300, 3), "uint8")
child = multiprocessing.get_context("fork").Process(target=model.segment, args=[photo], daemon=True)
child.start()
child.join(60)
sys.exit(child.exitcode != 0)
"""
    subprocess.run([sys.executable, "-c", program, MODEL], check=True)


def test_settings_come_from_the_environment_and_from_arguments(monkeypatch):
    monkeypatch.setenv("SEGSERVE_MAX_MEGAPIXELS", "0.1")
    with pytest.raises(segserve.SegserveError, match="max_megapixels"):
        segserve.load(MODEL).segment(PHOTO)
    assert segserve.load(MODEL, max_megapixels=1).segment(PHOTO).mask.shape == (300, 451)
