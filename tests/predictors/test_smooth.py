"""The option `smooth`, against its formula."""

from pathlib import Path

import numpy as np
import pytest

import segserve
from parts.graphs import Net, labels_only, resize
from parts.pictures import clouds

FIXTURES = Path(__file__).parents[1] / "fixtures"
FRAMES = [clouds(72, 48, seed) for seed in range(4)]
MODELS = {
    "classes": lambda folder: Net().shrink(4).mix().enlarge().save(folder),
    "two classes": lambda folder: Net().mix(4 * np.eye(3)[:2]).softmax().save(folder),
    "one logit": lambda folder: Net().mix([[4, 0, 0]]).save(folder),
    "resized": lambda folder: Net().mix().save(folder, [resize(32, 32), {"type": "Normalize"}]),
    "tiled": lambda folder: Net().mix().save(folder, tile=32),
    "multilabel": lambda folder: Net().mix(40 * np.eye(3)).save(folder, scores="multilabel"),
    "recurrent": lambda folder: FIXTURES / "recurrent-matting",
}


def averages(model, frames, weight):
    average = None
    for result in model.frames(frames, output="probabilities"):
        now = result.probabilities.astype(float)
        average = now if average is None else weight * average + (1 - weight) * now
        yield average


@pytest.mark.parametrize("kind", MODELS)
def test_probabilities_and_masks_follow_the_moving_average(tmp_path, kind):
    model = segserve.load(MODELS[kind](tmp_path))
    soft = model.frames(FRAMES, output="probabilities", smooth=0.7)
    hard = model.frames(FRAMES, smooth=0.7)
    for average, scores, labels in zip(averages(model, FRAMES, 0.7), soft, hard, strict=True):
        assert np.allclose(scores.probabilities, average, atol=1e-5)
        mask = average > 0.5 if kind == "multilabel" else average.argmax(axis=0)
        assert (labels.mask == mask).mean() > 0.995  # Ties may fall either way.


def test_a_threshold_applies_to_the_average(tmp_path):
    model = segserve.load(MODELS["classes"](tmp_path))
    *_, average = averages(model, FRAMES, 0.5)
    *_, result = model.frames(FRAMES, smooth=0.5, threshold=0.5)
    mask = np.where(average.max(axis=0) < 0.5, 3, average.argmax(axis=0))
    assert set(np.unique(mask)) == {0, 1, 2, 3} and (result.mask == mask).all()


def test_the_average_starts_again_at_a_new_size(tmp_path):
    model = segserve.load(MODELS["classes"](tmp_path))
    other = clouds(48, 72)
    *_, result = model.frames([*FRAMES, other], output="probabilities", smooth=0.9)
    alone = model.segment(other, output="probabilities")
    assert np.allclose(result.probabilities, alone.probabilities, atol=1e-6)


def test_the_state_counts_in_the_budget_until_its_video_ends(tmp_path):
    model = segserve.load(MODELS["classes"](tmp_path), max_memory_mb=987)
    before = model._scheduler.capacity
    results = model.frames(FRAMES, smooth=0.5)
    for _ in FRAMES:
        next(results)
        assert model._scheduler.capacity == before - 3 * 4 * 72 * 48
    del results
    assert model._scheduler.capacity == before


def test_it_is_refused_where_it_could_do_nothing(tmp_path):
    with pytest.raises(segserve.SegserveError, match="smooth applies only to a video"):
        segserve.load(Net().mix().save(tmp_path / "scores")).segment(FRAMES[0], smooth=0.5)
    with pytest.raises(segserve.SegserveError, match="smooth needs scores"):
        list(segserve.load(labels_only().save(tmp_path / "labels")).frames(FRAMES, smooth=0.5))
    with pytest.raises(segserve.SegserveError, match="smooth does not apply"):
        list(segserve.load(FIXTURES / "yolo-seg").frames(FRAMES, smooth=0.5))
