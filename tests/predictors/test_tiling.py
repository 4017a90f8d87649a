"""Sliding windows."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import segserve
from parts import dense
from parts.graphs import NORMALIZE, Net, many_classes, resize
from parts.inside import loaded
from parts.pictures import RED, b64, clouds, encode, flag, flat
from parts.server import refused
from segserve.context import RequestContext
from segserve.formats import outputs
from segserve.options import Options
from segserve.pipeline.task import SegmentRequest, SegmentTask
from segserve.runtime.footprint import DeviceLimits
from segserve.scheduling.memory import MemoryBudget
from segserve.scheduling.scheduler import Scheduler
from segserve.settings import Settings
from segserve.system.limits import MB


@pytest.fixture(scope="module")
def pixel_wise(tmp_path_factory):
    return segserve.load(Net().mix().argmax().save(tmp_path_factory.mktemp("model")))


@settings(max_examples=60)
@given(
    size=st.tuples(st.integers(1, 150), st.integers(1, 150)),
    tile=st.tuples(st.integers(16, 70), st.integers(16, 70)),
    overlap=st.floats(0, 0.7),
    blend=st.sampled_from(["mean", "smooth"]),
    flip=st.sampled_from(["none", "vertical"]),
)
def test_pixel_wise_model_gives_the_same_mask_tiled_and_whole(
    pixel_wise, size, tile, overlap, blend, flip
):
    image, stride = clouds(*size), [round(side * (1 - overlap)) for side in tile]
    result = pixel_wise.segment(
        image, tile=tile, stride=stride, blend=blend, flip=flip, output="probabilities"
    )
    logits = 4 * dense.normalized(image)[0]
    dense.assert_same_winners(result.mask, logits)
    np.testing.assert_allclose(result.probabilities, dense.softmax(logits), atol=1e-5)


def test_exact_ties_do_not_show_the_tiles(pixel_wise):
    image = clouds(301, 217) // 64 * 64
    assert (pixel_wise.segment(image, tile=64, blend="smooth").mask == image.argmax(axis=2)).all()


def test_smooth_blend_leaves_no_grid_from_a_model_that_is_wrong_on_its_rim(tmp_path):
    rim = np.zeros((1, 3, 128, 128))
    rim[:, 1] = 30
    rim[:, :, 8:-8, 8:-8] = 0
    model = segserve.load(Net((1, 3, 128, 128)).mix().then("Add", rim).save(tmp_path))
    inner = np.s_[8:-8, 8:-8]
    assert model.segment(flat(RED, 431, 377), tile=128).mask[inner].any()
    assert not model.segment(flat(RED, 431, 377), tile=128, blend="smooth").mask[inner].any()


def test_fixed_graph_gets_each_tile_stretched(tmp_path):
    image, ids = flag(201, 133)
    model = segserve.load(
        Net((1, 3, 96, 128)).mix().argmax().save(tmp_path, [resize(128, 96), NORMALIZE])
    )
    assert (model.segment(image, tile="50x40").mask == ids).all()


def test_labels_only_graph_can_be_tiled(server):
    image, ids = flag(201, 133)
    assert (server.result(encode(image), "labels", tile=48) == ids).all()


def test_serve_yaml_tiles_unless_the_request_forbids_it(tmp_path, serve):
    image = clouds(100, 80)
    server = serve(
        Net().mix().save(tmp_path, [resize(8, 8), NORMALIZE], tile=[48, 32], stride=[40, 20])
    )
    assert (server.result(encode(image)) == image.argmax(axis=2)).all()
    assert "x-tiled" not in server.segment(encode(image), tile="none").headers


def test_over_the_network_limit_only_a_plain_dynamic_model_tiles_by_itself(tmp_path, serve):
    Net().mix().save(tmp_path / "plain")
    Net().mix().save(
        tmp_path / "resizing", [{"type": "ResizeByShort", "short_size": 200}, NORMALIZE]
    )
    server, (image, ids) = serve(tmp_path, "--max-network-megapixels", 0.1), flag(1200, 200)
    assert server.segment(encode(image), "plain").headers["x-tiled"] == "true"
    assert (server.result(encode(image), "plain") == ids).all()
    refused(server.segment(encode(image), "plain", tile="none"), 413, "network_too_large", "tile")
    refused(server.segment(encode(image), "resizing"), 413, "network_too_large", "tile")


@pytest.mark.slow
def test_huge_image_never_holds_its_full_logits(tmp_path, serve):
    server = serve(many_classes(19).shrink(4).enlarge().argmax().save(tmp_path))
    mask = server.result(encode(clouds(8000, 8000, cell=400), "JPEG"))
    assert mask.shape == (8000, 8000) and len(np.unique(mask[::50, ::50])) > 10
    assert server.peak_mb < 1000  # full logits are 4900


def whole_image_context():
    """Each channel is measured against its own mean and spread, so tiles change the mask."""
    return Net().then("InstanceNormalization", np.ones(3), np.zeros(3))


@pytest.mark.slow
def test_photo_of_twelve_megapixels_gets_the_mask_of_one_pass(tmp_path):
    image = clouds(4000, 3000, cell=1000)
    mask = segserve.load(whole_image_context().save(tmp_path)).segment(image).mask
    some = image[4::8, 4::8].astype(float)
    wanted = ((some - some.mean(axis=(0, 1))) / some.std(axis=(0, 1))).argmax(axis=2)
    assert (mask[4::8, 4::8] == wanted).mean() > 0.99


def is_tiled(predictor, budget, size=(3000, 2000)):
    """Whether a photo is planned in tiles. Nothing runs."""
    plans = []

    class Recording(type(predictor)):
        def plan(self, request):
            plans.append(super().plan(request))
            return plans[-1]

    image = np.zeros((size[1], size[0], 3), np.uint8)
    request = SegmentRequest(Recording(**vars(predictor)), image, Options(), outputs.choose)
    with RequestContext(Scheduler(1, budget)) as context:
        SegmentTask(lambda: request, Settings.read(), context).plan()
    return plans[0].headers == {"X-Tiled": "true"}


def test_only_the_budget_itself_decides_between_one_pass_and_tiles(tmp_path):
    predictor = loaded(many_classes(19).save(tmp_path)).predictor
    assert is_tiled(predictor, MemoryBudget(500 * MB, 0))
    assert not is_tiled(predictor, MemoryBudget(4000 * MB, 0))
    crowded = MemoryBudget(4000 * MB, 0)
    crowded.add_resident(predictor, 3000 * MB)
    crowded.change(900 * MB)
    assert not is_tiled(predictor, crowded)


def test_photo_is_tiled_above_26_megapixels(tmp_path):
    predictor, budget = loaded(Net().mix().save(tmp_path)).predictor, MemoryBudget(2**40, 0)
    assert not is_tiled(predictor, budget, (6240, 4160))
    assert is_tiled(predictor, budget, (6300, 4200))


@pytest.mark.parametrize("limit", ["tensor", "memory"])
def test_photo_that_the_device_cannot_hold_is_tiled(tmp_path, limit):
    predictor = loaded(many_classes(19).save(tmp_path)).predictor
    predictor = replace(predictor, device=DeviceLimits(**{limit: 300 * MB}))
    assert is_tiled(predictor, MemoryBudget(2**40, 0))
    assert not is_tiled(predictor, MemoryBudget(2**40, 0), (1200, 900))


def test_every_protocol_says_that_a_photo_was_tiled_unasked(tmp_path, serve):
    server = serve(Net().mix().save(tmp_path / "m"), "--max-network-megapixels", 0.1)
    for size, wanted in (((600, 300), "true"), ((300, 300), None)):
        file = encode(flat(RED, *size))
        tensor = {"name": "image", "shape": [1], "datatype": "BYTES", "data": [b64(file)]}
        replies = [
            server.segment(file),
            server.post("/fd/m", json={"data": {"image": b64(file)}}),
            server.post("/hf/m", content=file),
            server.post("/semantic-segmentation", json={"image": b64(file)}),
            server.post("/v2/models/m/infer", json={"inputs": [tensor]}),
        ]
        assert [(r.status_code, r.headers.get("x-tiled")) for r in replies] == [(200, wanted)] * 5
