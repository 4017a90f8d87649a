"""Prompted models, against transformers' answers."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import QuantType, quantize_dynamic

import segserve
from parts.inside import loaded
from parts.instances import FIXTURES, answers, assert_same_instances, copied, iou, mask_of, photo_of
from parts.pictures import b64
from parts.server import Server, cli, refused, wait_for

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
SAM, ENCODER, DECODER = "hf-sam", "vision_encoder.onnx", "prompt_encoder_mask_decoder.onnx"
PHOTO = photo_of(SAM)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    copied(SAM, store / "points")
    folder = copied(SAM, store / "boxes")
    (folder / "extra/decoder_with_boxes.onnx").replace(folder / DECODER)
    return store


@pytest.fixture(scope="module")
def server(store):
    running = Server(store)
    yield running
    running.stop()


def best_answers(photo):
    """The fixture's rows give the object the category 0."""
    return [row | {"category_id": 1} for row in answers(SAM, photo) if row["best"]]


def options_of(prompt):
    points = list(zip(prompt.get("points", []), prompt.get("labels", []), strict=True))
    options = {
        name: [p for p, label in points if label == own]
        for name, own in (("points", 1), ("negative_points", 0))
    }
    if box := prompt.get("box"):
        options["boxes"] = [[*box[:2], *np.subtract(box[2:], box[:2]).tolist()]]
    return options


@pytest.mark.parametrize("photo", ["wide", "tall", "small"])
def test_answer_is_the_frameworks_best_candidate(server, photo):
    best = best_answers(photo)
    assert len(best) == 4
    for row in best:
        body = {"image": b64(photo_of(SAM, photo)), **options_of(row["prompt"])}
        for name in ("boxes",) if "boxes" in body else ("points", "boxes"):
            assert_same_instances(
                server.post("/segment", json=body | {"model": name}).json()["instances"], [row]
            )


def test_each_box_gives_an_instance_in_its_order(server):
    boxes = ["10,10,90,80", "300,200,120,100", "400,50,60,60"]
    alone = [server.result(PHOTO, "boxes", boxes=box)["instances"][0] for box in boxes]
    together = server.result(PHOTO, "boxes", boxes=",".join(boxes))["instances"]
    assert together == [each | {"prompt": index} for index, each in enumerate(alone)]


def test_entries_keep_their_box_when_others_are_left_out(server):
    boxes = "519,252,16,9,177,163,135,118,240,340,17,2,508,241,91,106"
    instances = server.result(PHOTO, "boxes", boxes=boxes)["instances"]
    filled = {each["prompt"]: each["pixels"] for each in instances if each["pixels"]}
    assert 0 < len(filled) < 4
    for output, options in (("regions", {}), ("instances", {"min_area": 1})):
        entries = server.result(PHOTO, "boxes", boxes=boxes, output=output, **options)[output]
        assert {each["prompt"]: each["pixels"] for each in entries} == filled


def test_no_boxes_give_no_instances(server):
    body = {"image": b64(PHOTO), "model": "boxes", "boxes": []}
    assert server.post("/segment", json=body).json()["instances"] == []
    for name in ("boxes", "points"):
        reply = server.post("/segment", json=body | {"model": name, "points": [[99, 99]]})
        assert len(reply.json()["instances"]) == 1


def test_only_a_decoder_that_takes_boxes_lists_them(server):
    assert "boxes" in server.model("boxes")["options"]
    assert "boxes" not in server.model("points")["options"]


@pytest.mark.parametrize(
    ("serve", "names"),
    [
        ("", ["background", "object"]),
        ("labels: [lesion]", ["background", "lesion"]),
        ("labels: [skin, lesion]", ["skin", "lesion"]),
    ],
)
def test_mask_is_1_on_the_object(tmp_path, serve, names):
    row, folder = best_answers("wide")[0], copied(SAM, tmp_path / "m", serve)
    result = segserve.load(folder).segment(PHOTO, output="mask", **options_of(row["prompt"]))
    assert iou(result.mask == 1, mask_of(row)) > 0.99 and result.mask.max() == 1
    assert [each.name for each in loaded(folder).predictor.classes] == names


def test_flags_that_are_repeated_are_joined(server, store, tmp_path):
    boxes, photo = ["10,10,90,80", "300,200,120,100"], FIXTURES / SAM / "photos/wide.png"
    cli(
        "segment",
        photo,
        "-o",
        tmp_path,
        "--model",
        store / "boxes",
        "--boxes",
        boxes[0],
        "--boxes",
        boxes[1],
    )
    written = json.loads((tmp_path / "wide.json").read_text())
    assert written["instances"] == server.result(PHOTO, "boxes", boxes=",".join(boxes))["instances"]


def test_embedding_is_cached_by_content_until_a_reload(serve, tmp_path):
    server = serve(folder := copied(SAM, tmp_path / "m"))

    def is_cached(image=PHOTO, **options):
        return (
            server.segment(image, points="50,50", **options).headers.get("x-embedding") == "cached"
        )

    first = server.result(PHOTO, points="60,60")
    assert is_cached() and server.result(PHOTO, points="60,60") == first
    assert not is_cached(photo_of(SAM, "tall")) and not is_cached(roi="0,0,99,99")
    (folder / "serve.yaml").write_text("labels: [thing]")
    wait_for(lambda: server.model("m")["classes"][1]["name"] == "thing")
    assert not is_cached()


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("points", {}, "points=x,y"),
        ("points", {"negative_points": "5,5"}, "points=x,y"),
        ("points", {"points": "5,5,6"}, "2 numbers for each"),
        ("points", {"points": "700,5"}, "x from 0 to 641"),
        ("points", {"points": "nan,5"}, "points"),
        ("points", {"boxes": "5,5,9,9"}, "takes no boxes"),
        ("points", {"points": "0.4,0.6"}, "in pixels"),
        ("boxes", {"boxes": "0.1,0.1,0.5,0.5"}, "in pixels"),
        ("boxes", {"boxes": "0,0,1,1"}, "in pixels"),
        ("boxes", {"boxes": "5,5,0,9"}, "above 0"),
        ("boxes", {"boxes": "1,1,1e39,50"}, "x from 0 to 641"),
        ("boxes", {"boxes": "5,5,9,9,1,1,9,9", "points": "6,6"}, "at most one box"),
    ],
)
def test_bad_prompt_is_told_what_to_send(server, name, options, words):
    refused(server.segment(PHOTO, name, **options), 422, "invalid_option", words)


def test_add_brings_both_graphs_whatever_their_names(tmp_path):
    row = best_answers("wide")[0]
    (bare := tmp_path / "bare").mkdir()
    for number, graph in enumerate((FIXTURES / SAM).glob("*.onnx")):
        shutil.copy(graph, bare / f"{number}.onnx")
    for source in ([FIXTURES / SAM], [bare, "--preset", "sam"]):
        cli("add", *source, "--name", "m", "--force", cwd=tmp_path)
        result = segserve.load(tmp_path / "model_store/m").segment(
            PHOTO, **options_of(row["prompt"])
        )
        assert_same_instances(result.instances, [row])
    cli("segment", FIXTURES / SAM / "photos", "-o", "out", "--points", "99,99", cwd=tmp_path)
    assert len(list(tmp_path.glob("out/*.json"))) == 3


def test_quantised_encoder_with_a_preset_gives_nearly_the_frameworks_mask(tmp_path):
    row = best_answers("wide")[0]
    shutil.copy(FIXTURES / SAM / DECODER, tmp_path)
    (tmp_path / "serve.yaml").write_text("preset: sam")
    quantize_dynamic(FIXTURES / SAM / ENCODER, tmp_path / ENCODER, weight_type=QuantType.QUInt8)
    # OpenVINO refuses this graph, and int8 copies are for the CPU provider.
    (ours,) = (
        segserve.load(tmp_path, provider="cpu")
        .segment(PHOTO, **options_of(row["prompt"]))
        .instances
    )
    assert iou(ours["mask"], mask_of(row)) > 0.9


def test_encoder_of_another_size_than_its_preprocessing_is_refused(tmp_path):
    config = copied(SAM, tmp_path / "m") / "preprocessor_config.json"
    config.write_text(config.read_text().replace("256", "128"))
    encoder = onnx.load(config.with_name(ENCODER))
    for side in encoder.graph.input[0].type.tensor_type.shape.dim[2:]:
        side.dim_value = 256
    onnx.save(encoder, config.with_name(ENCODER))
    with pytest.raises(segserve.SegserveError, match="takes only 256x256"):
        segserve.load(config.parent)


def test_decoder_whose_masks_are_something_else_is_refused(tmp_path):
    decoder = onnx.load(path := copied(SAM, tmp_path / "m") / DECODER)
    for node in decoder.graph.node:
        node.output[:] = ["unused" if name == "pred_masks" else name for name in node.output]
    decoder.graph.node.append(onnx.helper.make_node("Identity", ["iou_scores"], ["pred_masks"]))
    onnx.save(decoder, path)
    with pytest.raises(segserve.SegserveError, match="return_extra_metrics"):
        segserve.load(path.parent)
