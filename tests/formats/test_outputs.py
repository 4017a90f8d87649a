"""Each output and format, read back by somebody else's code."""

import base64
import io
import itertools

import cv2
import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image
from pycocotools import mask as coco

import segserve
from parts import GOLDEN, dense
from parts.graphs import UNSCALED, Net
from parts.pictures import BLUE, GREEN, RED, clouds, encode, flag, flat

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
PHOTO = clouds(90, 70)
FILE = encode(PHOTO)
LOGITS = 4 * dense.normalized(PHOTO)[0]
SCORES, WINNERS = dense.softmax(LOGITS), PHOTO.argmax(axis=2)
id_maps = arrays(
    np.uint8,
    st.tuples(st.integers(1, 14), st.integers(1, 14)),
    elements=st.integers(0, 2),
    fill=st.nothing(),
)


def drawn(ids):
    return encode(np.array([RED, GREEN, BLUE], np.uint8)[ids])


def test_mask_png_is_coloured_and_its_indices_are_the_ids(server):
    image, ids = flag()
    png = Image.open(io.BytesIO(server.segment(encode(image), "rgb").content))
    assert png.mode == "P" and (np.array(png) == ids).all()
    assert {color for _, color in png.convert("RGB").getcolors()} == {
        (128, 0, 0),
        (0, 128, 0),
        (128, 128, 0),
    }


def test_grey_mask_reads_as_ids_in_opencv(server):
    reply = server.segment(FILE, "rgb", palette=False)
    assert (
        cv2.imdecode(np.frombuffer(reply.content, np.uint8), cv2.IMREAD_UNCHANGED) == WINNERS
    ).all()


def test_the_model_decides_on_sixteen_bits_and_never_the_image(server):
    for file in (FILE, encode(flat(RED))):
        png, npy = (server.result(file, "wide", format=form) for form in ("png", "npy"))
        assert png.dtype == npy.dtype == np.uint16 and (png == npy).all()
    assert server.result(FILE, "wide").max() > 255
    assert server.result(FILE, "wide", classes=299).dtype == np.uint8


@pytest.mark.parametrize("form", ["png", "npy"])
def test_classes_gives_their_union(server, form):
    assert (server.result(FILE, "rgb", classes="red,2", format=form) == 255 * (WINNERS != 1)).all()


def test_class_name_may_hold_a_comma(server):
    assert (server.result(FILE, "道路 1", classes="a, b") == 255 * (WINNERS == 2)).all()


def assert_rle_is(document, ids):
    assert [entry["id"] for entry in document["classes"]] == np.unique(ids).tolist()
    for entry in document["classes"]:
        theirs = coco.encode(np.asfortranarray(ids == entry["id"]))
        assert entry["rle"] == {"size": list(ids.shape), "counts": theirs["counts"].decode()}
        assert (coco.decode(entry["rle"]) == (ids == entry["id"])).all()
        assert (entry["pixels"], entry["bbox"]) == (coco.area(theirs), coco.toBbox(theirs).tolist())


@given(id_maps)
def test_rle_is_what_pycocotools_writes(server, ids):
    assert_rle_is(server.result(drawn(ids), "rgb", format="json"), ids)


def test_json_mask_of_a_large_photo_is_compact(server):
    file = encode(cv2.resize(cv2.imread(str(GOLDEN / "images/chelsea.png")), (2048, 1024)), "JPEG")
    reply = server.segment(file, "softmax", format="json")
    assert len(reply.content) < 200_000
    assert_rle_is(reply.json(), server.result(file, "softmax"))


def test_array_encoding(server):
    mask = server.result(FILE, "rgb", format="json", encoding="array")
    assert mask["mask"] == WINNERS.tolist() and "rle" not in mask["classes"][0]
    scores = server.result(FILE, "rgb", output="probabilities", encoding="array")
    np.testing.assert_allclose(scores["data"], SCORES, atol=1e-6)


def test_probabilities_sum_to_one_and_their_argmax_is_the_mask(server):
    file = (GOLDEN / "images/chelsea.png").read_bytes()
    scores = server.result(file, "fixed_resize", output="probabilities", format="npy")
    assert scores.dtype == np.float32 and np.abs(scores.sum(axis=0) - 1).max() < 1e-5
    dense.assert_same_winners(server.result(file, "fixed_resize"), scores)


def test_chosen_probabilities_keep_their_order_and_values(server):
    document = server.result(FILE, "rgb", output="probabilities", classes="blue,red")
    assert document["classes"] == [{"id": 2, "name": "blue"}, {"id": 0, "name": "red"}]
    scores = np.frombuffer(base64.b64decode(document["data"]), "<f4").reshape(document["shape"])
    np.testing.assert_allclose(scores, SCORES[[2, 0]], atol=1e-6)


@pytest.mark.parametrize(
    ("model", "options", "wanted"),
    [
        ("rgb", {"output": "probabilities", "classes": "green"}, SCORES[1]),
        ("one", {"output": "probabilities"}, 1 / (1 + np.exp(-LOGITS[0]))),
        ("rgb", {"output": "confidence"}, SCORES.max(axis=0)),
    ],
)
def test_grey_png_of_a_probability(server, model, options, wanted):
    assert np.abs(server.result(FILE, model, **options) - 255 * wanted).max() < 0.501


def test_confidence_as_numbers(server):
    np.testing.assert_allclose(
        server.result(FILE, "rgb", output="confidence", format="npy"), SCORES.max(axis=0), atol=1e-6
    )
    assert server.result(FILE, "rgb", output="confidence", format="json")["shape"] == [70, 90]


@pytest.mark.parametrize(
    ("options", "alpha"), [({}, 1 - SCORES[0]), ({"classes": "red"}, SCORES[0])]
)
def test_cutout_has_a_soft_alpha(server, options, alpha):
    cutout = server.result(FILE, "rgb", output="cutout", **options)
    assert np.abs(cutout[..., 3] - 255 * alpha).max() < 0.501
    assert (cutout[..., :3] == PHOTO * (cutout[..., 3:] > 0)).all()


def test_overlay_of_chosen_classes_leaves_the_rest(server):
    wanted = np.where((WINNERS == 1)[..., None], 0.6 * PHOTO + 0.4 * np.array([0, 128, 0]), PHOTO)
    assert (
        np.abs(server.result(FILE, "rgb", output="overlay", classes="green") - wanted).max() <= 0.5
    )


def test_pixels_under_the_threshold_are_unknown(tmp_path):
    """Red is the probability of class 0, and the other two share the rest."""
    net = Net().mix([[1, 0, 0], [-0.5, 0, 0], [-0.5, 0, 0]], [0, 0.5, 0.5])
    image = np.hstack([flat((176, 0, 0), 1, 1), flat((181, 0, 0), 1, 1)])  # 0.69 and 0.71
    result = segserve.load(net.save(tmp_path, [UNSCALED])).segment(image, threshold=0.7)
    assert result.mask.tolist() == [[3, 0]] and result.classes[3].name == "unknown"


def test_threshold_moves_the_foreground_of_two_classes(server):
    assert (server.result(FILE, "one", threshold=0.9) == (LOGITS[0] >= np.log(9))).all()


def test_multilabel_classes_overlap(server):
    on = LOGITS > 0
    assert (server.result(FILE, "multi", format="npy") == on).all()
    assert (server.result(FILE, "multi", classes="green") == 255 * on[1]).all()
    for entry in server.result(FILE, "multi")["classes"]:
        assert (coco.decode(entry["rle"]) == on[entry["id"]]).all()
    features = server.result(FILE, "multi", output="polygons")["features"]
    assert sum(feature["properties"]["pixels"] for feature in features) == on.sum()
    assert server.segment(FILE, "multi", format="png").status_code == 422


@given(id_maps | id_maps.map(lambda ids: np.minimum(ids, 1)))
def test_polygons_are_valid_and_rasterise_back_to_the_mask(server, ids):
    features = server.result(drawn(ids), "rgb", output="polygons")["features"]
    y, x = np.indices(ids.shape) + 0.5
    painted = np.full(ids.shape, -1)
    for feature in features:
        polygon, about = shapely.geometry.shape(feature["geometry"]), feature["properties"]
        assert polygon.is_valid and polygon.area == about["pixels"]
        assert polygon.exterior.is_ccw and not any(hole.is_ccw for hole in polygon.interiors)
        inside = shapely.contains_xy(polygon, x, y)
        assert (painted[inside] == -1).all()
        painted[inside] = about["class_id"]
    assert (painted == ids).all()
    regions = (
        cv2.connectedComponents((ids == i).astype(np.uint8), connectivity=4)[0] - 1
        for i in range(3)
    )
    assert len(features) == sum(regions)


@pytest.mark.parametrize("model", ["rgb", "one", "multi", "portrait"])
@pytest.mark.parametrize(
    "output", ["mask", "probabilities", "confidence", "overlay", "cutout", "polygons"]
)
def test_options_combine_with_every_output(server, model, output):
    options = [{"classes": 1}, {"size": "model"}, {"flip": "both"}, {"threshold": 0.6}]
    options += [{"tile": 48, "blend": "smooth", "scales": "0.5,1"}]
    for one, other in itertools.combinations(options, 2):
        scores_only = output in ("probabilities", "confidence") and "threshold" in one | other
        senseless = scores_only or (model, output) == ("multi", "confidence")
        reply = server.segment(FILE, model, output=output, **one, **other)
        assert reply.status_code == (422 if senseless else 200), reply.text
