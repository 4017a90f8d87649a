"""The border-only inverse transform against the plain dense computation."""

import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import segserve
from parts import dense
from parts.graphs import NORMALIZE, UNSCALED, Net, many_classes, resize
from parts.pictures import BLUE, GREEN, RED, clouds, flag, flat

sides = st.integers(1, 260)


@pytest.mark.slow
@settings(max_examples=120)
@given(
    source=st.tuples(sides, sides),
    target=st.tuples(st.integers(8, 70), st.integers(8, 70)),
    padding=st.tuples(st.integers(0, 9), st.integers(0, 9)),
    classes=st.sampled_from([2, 3, 19, 150]),
    shrink=st.sampled_from([1, 2, 4, 8]),
    mode=st.sampled_from(["half_pixel", "align_corners", "asymmetric"]),
    cell=st.sampled_from([1, 12, 60]),
)
def test_mask_equals_the_argmax_of_full_size_logits(
    source, target, padding, classes, shrink, mode, cell
):
    image, (width, height) = clouds(*source, cell=cell), target
    padded = [width + padding[0], height + padding[1]]
    steps = [resize(*target), {"type": "Padding", "target_size": padded}, NORMALIZE]
    fed = np.full((padded[1], padded[0], 3), 127.5, np.float32)
    fed[:height, :width] = cv2.resize(image.astype(np.float32), target)
    with tempfile.TemporaryDirectory() as name:
        folder = many_classes(classes).shrink(shrink).enlarge(mode).save(Path(name), steps)
        logits = dense.resized(
            dense.run(folder, dense.normalized(fed))[0, :, :height, :width], *source
        )
        result = segserve.load(folder).segment(image, output="probabilities")
    dense.assert_same_winners(result.mask, logits)
    np.testing.assert_allclose(result.probabilities, dense.softmax(logits), atol=2e-4)


@pytest.mark.parametrize("others", [0, 40, 300])
def test_a_class_that_wins_no_cell_can_win_between_two(tmp_path, others):
    weights = [*[[-1, -1, 0]] * others, [5, 0, 0], [0, 5, 0], [4, 4, 0]]
    Net().mix(weights).save(tmp_path, [resize(2, 1), UNSCALED])
    image = np.hstack([flat(RED, 20, 10), flat(GREEN, 20, 10)])
    assert (segserve.load(tmp_path).segment(image).mask[0, [0, 20, 39]] - others).tolist() == [
        0,
        2,
        1,
    ]


def test_a_tie_goes_to_the_lowest_class(tmp_path):
    Net().mix([[0, 0, 0], [1, 0, 0], [1, 0, 0]]).shrink(4).enlarge().save(tmp_path)
    assert set(segserve.load(tmp_path).segment(flag()[0]).mask.ravel()) == {0, 1}


def test_target_size_is_width_then_height(tmp_path):
    image, ids = flag(48, 96)
    model = segserve.load(Net().mix().save(tmp_path, [resize(128, 64), NORMALIZE]))
    assert model.segment(image, size="model").mask.shape == (64, 128)
    assert (model.segment(image).mask == ids).mean() > 0.97


def test_fixed_graph_with_no_resize_gives_a_mask_of_the_images_size(tmp_path):
    image, ids = flag(100, 75)
    mask = segserve.load(Net((1, 3, 64, 128)).mix().argmax().save(tmp_path)).segment(image).mask
    assert mask.shape == (75, 100) and (mask == ids).mean() > 0.97


@pytest.mark.parametrize(
    ("shape", "inner"), [((None, 3, None, None), (80, 120)), ((1, 3, 60, 60), (40, 60))]
)
def test_image_larger_than_a_padding_target_is_served(tmp_path, shape, inner):
    image, ids = flag(120, 80)
    model = segserve.load(
        Net(shape).mix().save(tmp_path, [{"type": "Padding", "target_size": [60, 60]}, NORMALIZE])
    )
    assert model.segment(image, size="model").mask.shape == inner
    assert (model.segment(image).mask == ids).all()


def test_scale_padding_is_undone(tmp_path):
    image, ids = flag(120, 48)
    Net().mix().save(tmp_path, [{"type": "ScalePadding", "target_size": [240, 240]}, NORMALIZE])
    assert (segserve.load(tmp_path).segment(image).mask == ids).all()


def test_output_of_another_size_is_resized_to_the_inputs(tmp_path):
    image = clouds(97, 61)
    folder = Net().mix().shrink(2).save(tmp_path)
    logits = dense.resized(dense.run(folder, dense.normalized(image))[0], 97, 61)
    dense.assert_same_winners(segserve.load(folder).segment(image).mask, logits)


def test_one_panorama_does_not_change_later_images(tmp_path):
    step = {"type": "ResizeByShort", "short_size": 80, "max_size": 110}
    model = segserve.load(Net().mix().save(tmp_path, [step, NORMALIZE]))
    assert model.segment(flat(BLUE, 5000, 1), size="model").mask.shape == (1, 110)
    assert model.segment(flat(BLUE, 50, 50), size="model").mask.shape == (80, 80)


def test_many_classes_that_all_contend_give_the_dense_result(tmp_path):
    rng = np.random.default_rng(0)
    weights, bias = rng.normal(size=(400, 3)), rng.normal(size=400) / 10
    folder = Net().shrink(8).mix(weights, bias).enlarge().save(tmp_path, [NORMALIZE])
    cells = rng.integers(0, 256, (6, 9, 3), np.uint8)
    image = cells.repeat(8, axis=0).repeat(8, axis=1)
    scores = cv2.resize(cells / 127.5 - 1, (72, 48)) @ weights.T + bias
    assert np.mean(segserve.load(folder).segment(image).mask == scores.argmax(axis=2)) >= 0.999
