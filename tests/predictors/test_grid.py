"""`grid`, against SAM's mask generation written out plainly on the decoder's own outputs."""

import json
import shutil
import subprocess
import sys

import cv2
import numpy as np
import pytest

import segserve
from parts import ROOT, sam
from parts.instances import iou
from parts.server import wait_for
from segserve.context import RequestContext
from segserve.errors import BadOption, Cancelled
from segserve.formats import outputs
from segserve.geometry import Size
from segserve.imaging.resampler import Resampler1D
from segserve.options import Options
from segserve.pipeline.task import SegmentRequest, SegmentTask
from segserve.predictors.instances.frame import positive
from segserve.predictors.prompted.grid import Planes
from segserve.scheduling.memory import MemoryBudget
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings

HF_SAM = ROOT / "tests/fixtures/hf-sam"


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    folder = tmp_path_factory.mktemp("colours")
    sam.encoder(folder)
    sam.colour_decoder(folder)
    (folder / "serve.yaml").write_text("preset: sam2")
    return segserve.load(folder)


def test_each_object_comes_once_and_names_its_first_cell(colours):
    photo, red = sam.two_discs()
    found = colours.segment(photo, grid=4, min_stability=0, iou=0.3).instances
    # The cells' centres are at x = 50, 150, ... and y = 37.5, 112.5, ...
    assert found[0]["prompt"] == 0
    (disc,) = (each for each in found if iou(each["mask"], red) > 0.8)
    assert disc["prompt"] == 10
    assert len(colours.segment(photo, grid=4, min_stability=0, iou=1).instances) == 16


def test_score_and_stability_have_sams_defaults(colours):
    photo, _ = sam.two_discs()
    # This decoder's logits never reach 1, and its score is 0.9.
    assert colours.segment(photo, grid=2).instances == []
    assert colours.segment(photo, grid=2, min_stability=0).instances
    assert colours.segment(photo, grid=2, min_stability=0, min_score=0.91).instances == []


def test_grid_lies_over_the_roi(colours):
    photo, _ = sam.two_discs()
    (disc,) = colours.segment(photo, grid=1, min_stability=0, roi=(200, 100, 200, 200)).instances
    left, top, width, height = disc["bbox"]
    assert (left + width / 2, top + height / 2) == pytest.approx((300, 200), abs=2)
    assert 140 < width <= 160


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"grid": 2, "points": [5, 5]}, "leave out points and boxes"),
        ({"grid": 2, "boxes": [5, 5, 9, 9]}, "leave out points and boxes"),
        ({"points": [5, 5], "iou": 0.5}, "iou applies only to grid"),
        ({"points": [5, 5], "min_stability": 0.5}, "min_stability applies only to grid"),
    ],
)
def test_options_that_do_not_go_together_are_refused(colours, options, message):
    with pytest.raises(BadOption, match=message):
        colours.segment(sam.two_discs()[0], **options)


def test_long_grid_lets_a_click_through_and_can_be_cancelled(colours):
    scheduler = Scheduler(1, MemoryBudget(2**30, 0))
    photo = cv2.resize(sam.two_discs()[0], (3000, 2000))

    def submit(context, **options):
        given = Options.read(options.items())
        request = SegmentRequest(colours._model.predictor, photo, given, outputs.choose)
        return scheduler.submit(SegmentTask(lambda: request, Settings.read(), context))

    with RequestContext(scheduler) as long, RequestContext(scheduler) as short:
        everything = submit(long, grid=64, min_stability=0)
        wait_for(lambda: scheduler.has_slot(long.job))
        assert b'"prompt":0' in submit(short, points=[9, 9]).result(60).value
        assert not everything.done()
        long.cancel(Cancelled("the client left"))
        with pytest.raises(Cancelled):
            everything.result(60)
    assert scheduler.memory.reserved == 0


@pytest.mark.parametrize("size", [Size(20, 9), Size(32, 32), Size(333, 71), Size(1, 1)])
@pytest.mark.parametrize("twice", [False, True])
def test_measures_are_those_of_the_resized_plane(size, twice):
    """`twice` resizes as the first SAM does: to the encoder's input, and then to the photo."""
    rng = np.random.default_rng(0)
    tables = tuple(Resampler1D.linear(32, side) for side in size)
    if twice:
        first = Resampler1D.linear(32, 128)
        tables = tuple(Resampler1D.linear(128, side).after(first) for side in size)
    planes = Planes(tables)
    for shift in (-30, -4, 0, 30):
        logits = 12 * cv2.blur(rng.normal(size=(32, 32)).astype(np.float32), (5, 5)) + shift
        resized = cv2.resize(cv2.resize(logits, (128, 128)) if twice else logits, size)
        for level in (-1, 1):
            assert planes.count_above(logits, level) == (resized > level).sum()
        y, x = np.nonzero(resized > 0)
        assert planes.corners(logits) == ((x.min(), y.min(), x.max(), y.max()) if len(x) else None)
        mask = positive(planes.unpacked(*planes.packed(logits)), tables)
        np.testing.assert_array_equal(mask.whole(size), resized > 0)


def generated(scores, logits, size, min_score, min_stability, most_iou):
    """The prompt, score and mask of each candidate that is kept. SAM 2 stretches its photo."""
    kept = []
    for flat in np.argsort(-scores, axis=None, kind="stable"):
        prompt, index = divmod(flat, scores.shape[1])
        plane = cv2.resize(logits[prompt, index], size)
        if scores[prompt, index] <= min_score or not (plane > 0).any():
            continue
        if (plane > 1).sum() / (plane > -1).sum() <= min_stability:
            continue
        y, x = np.nonzero(plane > 0)
        box = np.zeros(plane.shape, bool)
        box[y.min() : y.max(), x.min() : x.max()] = True
        if all(iou(box, other) <= most_iou for *_, other in kept):
            kept.append((prompt, scores[prompt, index], plane > 0, box))
    return [entry[:3] for entry in kept]


@pytest.mark.parametrize("batch", ["b", 1])
def test_all_three_candidates_count_in_batches_or_not(tmp_path, batch):
    sam.encoder(tmp_path)
    sam.cone_decoder(tmp_path, batch)
    (tmp_path / "serve.yaml").write_text("preset: sam2")
    model = segserve.load(tmp_path)
    assert (model._model.predictor.batch_size > 1) == (batch == "b")
    centres = (np.arange(5) + 0.5) * sam.SIDE / 5
    scores, logits = sam.cones(np.array([(x, y) for y in centres for x in centres]))
    for limits in ((0.88, 0.95, 0.7), (0.5, 0.6, 0.4), (0.9, 0.8, 0.9)):
        options = dict(zip(("min_score", "min_stability", "iou"), limits, strict=True))
        if limits[0] == 0.88:
            options = {}
        found = model.segment(sam.two_discs()[0], grid=5, **options).instances
        expected = generated(scores, logits, (400, 300), *limits)
        assert 1 < len(found) == len(expected) < 75
        for ours, (prompt, score, mask) in zip(found, expected, strict=True):
            assert (ours["prompt"], ours["score"]) == (prompt, pytest.approx(score, abs=1e-5))
            assert iou(ours["mask"], mask) > 0.999


@pytest.mark.parametrize("decoder", ["prompt_encoder_mask_decoder", "extra/decoder_with_boxes"])
def test_each_cell_of_a_real_export_gets_what_a_click_there_gets(tmp_path, decoder):
    for name in ("preprocessor_config.json", "vision_encoder.onnx", f"{decoder}.onnx"):
        shutil.copy(HF_SAM / name, tmp_path)
    model = segserve.load(tmp_path)
    photo = sam.two_discs()[0]
    found = model.segment(photo, grid=3, min_score=0, min_stability=0, iou=1).instances
    for cell in (0, 5, 8):
        row, column = divmod(cell, 3)
        point = [400 * (column + 0.5) / 3, 300 * (row + 0.5) / 3]
        (clicked,) = model.segment(photo, points=point).instances
        best = next(each for each in found if each["prompt"] == cell)
        assert best["score"] == pytest.approx(clicked["score"], abs=1e-4)
        assert iou(best["mask"], clicked["mask"]) > 0.999


@pytest.mark.slow
def test_large_photo_holds_no_mask_that_is_dropped(tmp_path):
    model, image = tmp_path / "m", tmp_path / "photo.jpg"
    sam.sam_2(model, "samexporter")
    cv2.imwrite(image, cv2.resize(sam.two_discs()[0], (3000, 2000)))
    # Most of these 256 clicks give the blue ground, whose masks would take 130 MB as bits.
    options = {"grid": 16, "min_score": 0, "min_stability": 0}
    case = {"model": str(model), "image": str(image), "via": "http", "options": options}
    command = [sys.executable, "-m", "parts.gauge"]
    printed = subprocess.check_output(
        command, input=json.dumps([case]).encode(), cwd=ROOT / "tests"
    )
    (result,) = json.loads(printed)
    assert not result["error"]
    assert result["used"] <= result["reserved"] < 120
