"""Other exporters' configs: their rules spelt out by hand, and what is refused."""

import json
import re

import cv2
import numpy as np
import onnx
import pytest
import yaml
from onnx import TensorProto
from PIL import Image

import segserve
from parts import dense
from parts.graphs import Net, many_classes
from parts.inside import loaded
from parts.pictures import clouds
from parts.server import cli
from segserve.errors import AmbiguousModel, ModelError
from segserve.geometry import Size
from segserve.imaging.preprocess.preprocessor import Preprocessor
from segserve.models.folder import read_manifest

IMAGE = clouds(301, 177, cell=5)
SEGFORMER = {"image_processor_type": "SegformerImageProcessor", "size": 64}
NAMES = "{0: 'wall', 1: \"it's\", 2: '道路', 3: 'd'}"
YOLO = {"author": "Ultralytics", "task": "semantic", "imgsz": "[96, 128]", "stride": "32"}


def exported(folder, net, files=None, metadata=None):
    folder.mkdir(parents=True, exist_ok=True)
    model = net.model()
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, folder / "model.onnx")
    for name, content in (files or {}).items():
        text = yaml.dump(content) if name.endswith(".yml") else json.dumps(content)
        (folder / name).write_text(text)
    return folder


def hub(processor, **config):
    return {"preprocessor_config.json": processor, "config.json": config}


def mmdeploy(*transforms, component="ResizeMask", **head):
    steps = [{"type": "LoadImageFromFile"}, *transforms, {"type": "Collect", "keys": ["img"]}]
    tasks = [{"module": "Transform", "transforms": steps}, {"module": "Net"}]
    return {
        "pipeline.json": {
            "pipeline": {
                "tasks": [*tasks, {"module": "mmseg", "component": component, "params": head}]
            }
        }
    }


def paddlex(*transforms, kind="segmenter", **more):
    about = {"model_type": kind, "labels": list("abcd")}
    return {"model.yml": {"Transforms": list(transforms), "_Attributes": about, **more}}


def body(shape=(1, 3, None, None)):
    net = many_classes(4)
    net.shape = shape
    return net


def assert_served_and_exported(folder, logits):
    dense.assert_same_winners(segserve.load(folder).segment(IMAGE).mask, logits)
    cli("export", folder, "-o", folder / ".copy")
    dense.assert_same_winners(segserve.load(folder / ".copy").segment(IMAGE).mask, logits)


@pytest.mark.parametrize(
    ("dynamic", "above", "below"), [(False, 10, 11), (True, 10, 11), (True, 7, 8)]
)
def test_ultralytics_letterbox_is_centred_on_grey_and_cropped_off(tmp_path, dynamic, above, below):
    width, height, imgsz = (128, 75, "[96, 128]") if above == 10 else (192, 113, "[192, 192]")
    shape = (1, 3, None, None) if dynamic else (1, 3, 96, 128)
    metadata = YOLO | {"names": NAMES, "imgsz": imgsz, "args": str({"dynamic": dynamic})}
    plain = exported(tmp_path / "plain", body(shape).shrink(8).enlarge())
    folder = exported(
        tmp_path / "m", body(shape).shrink(8).enlarge().argmax(to=TensorProto.UINT8), None, metadata
    )
    boxed = np.pad(
        cv2.resize(IMAGE, (width, height)), ((above, below), (0, 0), (0, 0)), constant_values=114
    )
    logits = dense.run(plain, dense.normalized(boxed, 0, 1))[0, :, above:-below]
    assert_served_and_exported(folder, dense.resized(logits, 301, 177))
    assert [c.name for c in segserve.load(folder).classes] == ["wall", "it's", "道路", "d"]


def test_paddlex_1_has_width_first_floats_and_bgr(tmp_path):
    normalize = {
        "mean": [0.4, 0.5, 0.6],
        "std": [0.2] * 3,
        "min_val": [5] * 3,
        "max_val": [205] * 3,
    }
    steps = {"Resize": {"target_size": (64, 48), "interp": "LINEAR"}}, {"Normalize": normalize}
    folder = exported(tmp_path, body(), paddlex(*steps, TransformsMode="BGR"))
    pixels = (cv2.resize(IMAGE[..., ::-1].astype(np.float32), (64, 48)) - 5) / 200 * 255
    logits = dense.run(folder, dense.normalized(pixels, normalize["mean"], 0.2))[0]
    assert_served_and_exported(folder, dense.resized(logits, 301, 177))


def test_paddlex_2_has_height_first_and_bytes(tmp_path):
    steps = [
        {"Resize": {"target_size": [64, 100], "interp": "CUBIC", "keep_ratio": True}},
        {"Padding": {"target_size": None, "pad_mode": 0, "size_divisor": 32, "offsets": None}},
        {"Normalize": {"mean": [0.5] * 3, "std": [0.5] * 3, "is_scale": True}},
    ]
    folder = exported(tmp_path, body().shrink(4).enlarge(), paddlex(*steps, version="2.1.0"))
    pixels = cv2.resize(IMAGE, (100, 59), interpolation=cv2.INTER_CUBIC).astype(np.float32)
    padded = np.pad(pixels, ((0, 5), (0, 28), (0, 0)), constant_values=127.5)
    logits = dense.run(folder, dense.normalized(padded))[0, :, :59, :100]
    dense.assert_same_winners(
        segserve.load(folder).segment(IMAGE).mask, dense.resized(logits, 301, 177)
    )


def test_one_channel_head_is_compared_with_its_threshold_at_full_size(tmp_path):
    steps = {"type": "Resize", "size": [64, 48]}, {"type": "Normalize", "mean": 127.5, "std": 127.5}
    net = (
        Net()
        .mix([[3, 0, 0]])
        .then("Sigmoid")
        .then("Greater", 0.3)
        .then("Cast", to=TensorProto.INT64)
    )
    folder = exported(tmp_path, net, mmdeploy(*steps, num_classes=2, out_channels=1))
    logit = dense.resized(3 * dense.normalized(cv2.resize(IMAGE, (64, 48)))[0, :1], 301, 177)
    assert_served_and_exported(
        folder, np.concatenate([np.full_like(logit, np.log(0.3 / 0.7)), logit])
    )


def test_centre_crop_becomes_a_resize_of_the_whole_photo_with_a_note(tmp_path):
    processor = {"feature_extractor_type": "MobileViTFeatureExtractor", "size": 72, "crop_size": 64}
    folder = exported(tmp_path, body().shrink(4), hub(processor))
    pixels = np.array(Image.fromarray(IMAGE).resize((64, 64), Image.BILINEAR))[..., ::-1]
    logits = dense.resized(dense.run(folder, dense.normalized(pixels, 0, 1))[0], 301, 177)
    assert_served_and_exported(folder, logits)
    assert "whole photo" in loaded(folder / ".copy").describe()["notes"][0]


def test_single_resize_back_also_holds_for_mirrored_copies(tmp_path):
    folder = exported(tmp_path, body().shrink(4), hub(SEGFORMER | {"do_normalize": False}))
    fed = dense.normalized(np.array(Image.fromarray(IMAGE).resize((64, 64), Image.BILINEAR)), 0, 1)
    both = dense.run(folder, fed)[0] + dense.run(folder, fed[..., ::-1])[0, ..., ::-1]
    result = segserve.load(folder).segment(IMAGE, flip="horizontal", output="probabilities")
    wanted = dense.softmax(dense.resized(both / 2, 301, 177))
    np.testing.assert_allclose(result.probabilities, wanted, atol=1e-4)


def test_first_config_wins_and_serve_yaml_overrides_its_names(tmp_path):
    names = {str(index): f"class {index}" for index in sorted(range(12), key=str)}
    files = hub(SEGFORMER, id2label=names) | paddlex()
    folder = exported(tmp_path, many_classes(12), files)
    (folder / "onnx").mkdir()
    (folder / "model.onnx").rename(folder / "onnx/model.onnx")
    (folder / "onnx/model_quantized.onnx").touch()
    about = loaded(folder).describe()
    assert about["config"] == "preprocessor_config.json"
    assert [item["name"] for item in about["classes"]] == [f"class {i}" for i in range(12)]
    (folder / "serve.yaml").write_text(f"labels: {list('abcdefghijkl')}")
    assert loaded(folder).classes[11].name == "l"


def test_json_as_windows_saves_it_is_read(tmp_path):
    text = json.dumps(SEGFORMER, indent=2).replace("\n", "\r\n")
    (exported(tmp_path, body()) / "preprocessor_config.json").write_text(text, "utf-8-sig")
    (tmp_path / "config.json").write_text(json.dumps({"best_loss": float("inf")}), "utf-16")
    assert loaded(tmp_path).describe()["transforms"][0]["target_size"] == [64, 64]


@pytest.mark.parametrize(
    ("files", "metadata", "words"),
    [
        (hub({"image_processor_type": "EomtImageProcessor"}), None, "EomtImageProcessor"),
        (hub({"image_processor_type": "DetrImageProcessor"}), None, "only instance models"),
        (hub(SEGFORMER | {"do_sharpen": True}), None, "do_sharpen"),
        (hub(SEGFORMER | {"do_center_crop": True}), None, "do_center_crop"),
        (hub(SEGFORMER | {"size": {"max_height": 9}}), None, "max_height"),
        (hub(SEGFORMER | {"resample": 9}), None, "resample"),
        (hub(SEGFORMER, id2label={"0": "a", "2": "c"}), None, "every id from 0"),
        (hub(SEGFORMER, id2label={"0": "a", "1": "c"}), None, "4 classes"),
        (hub([]), None, "JSON object"),
        (hub(SEGFORMER, architectures=["DPTForDepthEstimation"]), None, "DepthEstimation"),
        (mmdeploy({"type": "CLAHE"}), None, "CLAHE"),
        (mmdeploy({"type": "Resize", "size": 9, "ratio": 2}), None, "ratio"),
        (mmdeploy(component="ResizeInstanceMask"), None, "only instance models"),
        ({"pipeline.json": {"stages": []}}, None, "--dump-info"),
        (paddlex({"Dehaze": {}}), None, "Dehaze"),
        (paddlex({"DecodeImg": {"use_stretch": True}}), None, "use_stretch"),
        (paddlex(kind="detector"), None, "detector"),
        (None, YOLO | {"task": "segment"}, "not what an Ultralytics"),
        (None, YOLO | {"names": "open('ran', 'w')"}, "not plain data"),
        (None, None, "--preset"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_reader_does_not_know_is_refused_by_name(tmp_path, files, metadata, words):
    with pytest.raises(segserve.SegserveError, match=words):
        segserve.load(exported(tmp_path, body(), files, metadata))


def test_add_copies_a_config_untouched_or_applies_flags_to_it(tmp_path):
    source = exported(tmp_path / "source", body(), hub(SEGFORMER, id2label=dict(enumerate("abcd"))))
    cli("add", source / "model.onnx", "--store", tmp_path, "--name", "plain")
    cli("add", source, "--store", tmp_path, "--name", "larger", "--size", "96x80")
    plain, larger = (loaded(tmp_path / name).describe() for name in ("plain", "larger"))
    assert (plain["config"], larger["config"]) == ("preprocessor_config.json", "deploy.yaml")
    assert larger["transforms"] == [
        plain["transforms"][0] | {"target_size": [96, 80]},
        plain["transforms"][1],
    ]
    assert larger["classes"] == plain["classes"] and plain["classes"][3]["name"] == "d"


def test_onnx_file_does_not_take_another_files_pipeline(tmp_path):
    source = exported(tmp_path / "source", body(), mmdeploy({"type": "Resize", "size": 9}))
    (source / "end2end.onnx").touch()
    assert (
        "--preset" in cli("add", source / "model.onnx", "--store", tmp_path / "s", ok=False).stderr
    )


def test_preset_takes_the_size_of_a_fixed_graph(tmp_path):
    source = exported(tmp_path / "source", Net((1, 3, 40, 56)).mix([[2, 0, -1]]))
    cli("add", source, "--store", tmp_path, "--name", "m", "--preset", "birefnet", "--std", 1)
    dim = IMAGE // 2
    pixels = np.array(Image.fromarray(dim).resize((56, 40), Image.LANCZOS))
    fed = dense.normalized(pixels / pixels.max() * 255, (0.485, 0.456, 0.406), 1)
    alpha = 1 / (1 + np.exp(-dense.run(source, fed)[0]))
    wanted = dense.resized((alpha - alpha.min()) / np.ptp(alpha), 301, 177)[0]
    result = segserve.load(tmp_path / "m").segment(dim, output="probabilities")
    np.testing.assert_allclose(result.probabilities[1], wanted, atol=1e-4)


def test_modnet_preset_resizes_only_photos_that_are_wholly_above_or_below_its_size(tmp_path):
    source = exported(tmp_path / "source", Net().mix([[2, 0, -1]]).then("Sigmoid"))
    cli("add", source, "--store", tmp_path, "--name", "m", "--preset", "modnet")
    model = segserve.load(tmp_path / "m")
    for photo, fed in {
        (1080, 1920): (512, 896),
        (300, 700): (288, 672),
        (400, 200): (1024, 512),
    }.items():
        assert model.segment(np.zeros(photo, np.uint8), size="model").mask.shape == fed


def test_network_that_rounds_its_output_up_is_padded(tmp_path):
    blocks = {"kernel_shape": [1, 1], "strides": [8, 8]}
    net = Net().then("MaxPool", **blocks).then("Resize", "", [1.0, 1.0, 8.0, 8.0])
    source = exported(tmp_path / "source", net)
    flags = "--preset", "imagenet", "--mean", 0, "--std", 1
    cli("add", source, "--store", tmp_path, "--name", "m", *flags)
    wanted = IMAGE[::8, ::8].argmax(axis=2).repeat(8, axis=0).repeat(8, axis=1)[:177, :301]
    assert np.array_equal(segserve.load(tmp_path / "m").segment(IMAGE).mask, wanted)
    assert np.array_equal(segserve.load(net.save(tmp_path / "plain")).segment(IMAGE).mask, wanted)


def test_mask_queries_of_a_fast_processor_with_a_float64_grid(tmp_path):
    # Query 0 claims red for class 1, and query 1 claims green for class 0.
    net, across = Net(opset=16), np.linspace(-1, 1, 32)
    classes = net.node(
        "Add",
        net.node("Mul", net.node("ReduceMean", "x", keepdims=0), 0.0),
        [[[0.0, 9, 0], [9, 0, 0]]],
    )
    grid = net.node("Cast", np.dstack(np.meshgrid(across, across))[None], to=TensorProto.DOUBLE)
    net.then("GridSample", grid, align_corners=1).mix([[9, -9, 0], [-9, 9, 0]])
    processor = {
        "image_processor_type": "MaskFormerImageProcessorFast",
        "size": [32, 32],
        "do_pad": True,
    }
    exported(tmp_path, net, hub(processor | {"image_mean": 0.5, "image_std": 0.5}))
    onnx.save(net.model([classes, net.last]), tmp_path / "model.onnx")
    image = clouds(32, 32, cell=8)
    with pytest.raises(segserve.SegserveError, match="task: semantic"):
        segserve.load(tmp_path).segment(image)
    (tmp_path / "serve.yaml").write_text("task: semantic")
    result = segserve.load(tmp_path).segment(image, output="probabilities")
    clear = image[..., 0] != image[..., 1]
    assert (result.mask == (image[..., 0] > image[..., 1]))[clear].all()
    np.testing.assert_allclose(result.probabilities.sum(axis=0), 1, atol=1e-6)


def first_class(folder):
    return segserve.load(folder).segment(IMAGE).classes[0].name


@pytest.mark.parametrize(
    "name", ["serve.YAML", "Serve.yaml", "serve.yaml.txt", "serve.yaml.yaml", "SERVE.yml.TXT"]
)
def test_name_that_differs_only_as_windows_hides_is_read(tmp_path, name):
    folder = exported(
        tmp_path,
        body(),
        {"Preprocessor_Config.json.txt": SEGFORMER, "config.JSON": {"id2label": list("abcd")}},
    )
    assert first_class(folder) == "a"
    (folder / name).write_text("labels: [w, x, y, z]")
    assert first_class(folder) == "w"


@pytest.mark.parametrize(
    "names",
    [
        *(["serve (1).yaml"], ["serve - Copy.yml"], ["server.yaml"], ["serve.ymal"]),
        *(["serve.json"], ["serve.yaml.rtf"], ["config (2).json"], ["deploy copy.yaml"]),
        *(["serve.yaml", "serve.yml"], ["serve.yaml", "serve(1).yaml"]),
        *(["preprocessor_config (1).json"], ["segserve.yaml"], ["SegServe.yml"], ["serve.conf"]),
        ["onnx/serve.yaml"],
    ],
    ids=str,
)
@pytest.mark.parametrize("version", ["", "2"])
def test_other_near_miss_loads_and_is_named_to_each_request(tmp_path, names, version):
    exported(tmp_path / version, body())
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(SEGFORMER))
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"description: {name}")
    model = segserve.load(tmp_path)
    with pytest.raises(AmbiguousModel, match=re.escape(names[-1])):
        model.segment(IMAGE)


def test_backups_and_other_tools_files_are_no_near_misses(tmp_path):
    folder = exported(tmp_path, body(), None, YOLO | {"names": NAMES})
    others = "model.yaml model.xml config.yaml service.yaml deployment.yaml metadata.yaml args.yaml"
    for name in (*others.split(), "serve.py", "serve.yaml.bak", "serve.yaml~", "._serve.yaml"):
        (folder / name).write_text("x: 1")
    assert first_class(folder) == "wall"
    for name in ("serve.yaml", "serve.yml"):
        (folder / name).write_text("labels: [w, x, y, z]")
    (folder / "serve - Copy.yaml").write_text("labels: [a, b, c, d]")
    assert first_class(folder) == "w"


@pytest.mark.parametrize(
    "value",
    ["!!bool maybe", "!!float ''", "!!int ''", "!!timestamp x", "{[a]: b}", "[" * 5000, "9" * 5000],
    ids=lambda value: value[:12],
)
@pytest.mark.parametrize("name", ["serve.yaml", "deploy.yaml", "model.yml", "pipeline.json"])
def test_value_that_trips_a_parser_is_an_error_that_names_the_file(tmp_path, name, value):
    folder = exported(tmp_path, body(), None, YOLO)
    (folder / name).write_text(f'{{"tile": {value}}}')
    with pytest.raises(ModelError, match=name):
        segserve.load(folder)


@pytest.mark.parametrize(
    ("photo", "fed"),
    [((1024, 320), (1344, 448)), ((320, 1024), (448, 1344)), ((640, 480), (1088, 800))],
)
def test_mask_former_rounds_a_short_side_that_the_long_one_limits(tmp_path, photo, fed):
    exported(tmp_path, body(), hub({"image_processor_type": "Mask2FormerImageProcessor"}))
    steps = read_manifest(tmp_path, "m").config.steps
    assert Preprocessor(steps).network_size(Size(*photo)) == fed


def test_rf_detr_processor_resizes_floats_with_no_antialiasing(tmp_path):
    processor = {"image_processor_type": "RfDetrImageProcessor", "format": "coco_detection"}
    processor |= {"size": {"height": 48, "width": 64}, "do_pad": True}
    manifest = read_manifest(exported(tmp_path, body(), hub(processor)), "m")
    steps = Preprocessor(manifest.config.steps)
    planes = steps.apply(IMAGE, steps.ops(Size(301, 177)))
    wanted = cv2.resize(IMAGE.astype(np.float32), (64, 48))
    assert manifest.task == "instance"
    np.testing.assert_allclose(planes.transpose(1, 2, 0), wanted, atol=1e-2)
