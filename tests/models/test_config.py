"""deploy.yaml, serve.yaml and model folders, as people save them."""

import codecs
import shutil
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import segserve
from parts.graphs import Net
from parts.pictures import clouds
from segserve.configs.deploy import parse_deploy
from segserve.configs.serve import Serve, parse_serve
from segserve.errors import ModelError
from segserve.geometry import Size
from segserve.imaging.preprocess.preprocessor import Preprocessor
from segserve.imaging.preprocess.transforms import TRANSFORMS

CLEAN = """Deploy:
  model: model.pdmodel
  transforms:
  - type: Resize
    target_size: [40, 24]
  - type: Normalize
    mean: [0.4, 0.5, 0.6]
    std: [0.4, 0.5, 0.6]
"""
SAVED = {
    "BOM": codecs.BOM_UTF8 + CLEAN.encode(),
    "UTF-16": CLEAN.encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "Chinese comments": CLEAN.replace("\n", "  # 预处理\n").encode(),
    "quoted numbers": CLEAN.replace("40", "'40'").replace("0.5", '"0.5"').encode(),
    "exponent": CLEAN.replace("0.4", "4e-1").encode(),
    "anchors": CLEAN.replace("mean:", "mean: &id001")
    .replace("std: [0.4, 0.5, 0.6]", "std: *id001")
    .encode(),
    "tuples": CLEAN.replace("target_size:", "target_size: !!python/tuple").encode(),
    "PaddleX": f"---\nGlobal:\n  model_name: X\n{CLEAN}  input_shape: [-1, 3, null, -1]\n".encode(),
    "Windows path": CLEAN.replace("model.pdmodel", r"C:\out\model.pdmodel").encode(),
    "wrong about the graph": f"{CLEAN}  output_op: argmax\n  input_shape: [1, 1, 7, 7]\n".encode(),
}


@pytest.fixture
def folder(tmp_path):
    made = Net().mix().save(tmp_path / "road")
    (made / "deploy.yaml").write_text(CLEAN)
    return made


def probabilities(folder):
    return segserve.load(folder).segment(clouds(60, 50), output="probabilities").probabilities


def failure(folder):
    with pytest.raises(ModelError) as caught:
        segserve.load(folder)
    return str(caught.value)


@pytest.mark.parametrize("way", SAVED)
def test_deploy_yaml_as_people_save_it_gives_the_same_model(folder, way):
    clean = probabilities(folder)
    (folder / "deploy.yaml").write_bytes(SAVED[way])
    assert (probabilities(folder) == clean).all()


@pytest.mark.parametrize("name", ["deploy.yml", "inference.yml"])
def test_other_file_names(folder, name):
    clean = probabilities(folder)
    (folder / "deploy.yaml").rename(folder / name)
    (folder / "model.onnx").rename(folder / "Road v2.ONNX")
    (folder / "._Road v2.onnx").write_bytes(b"a Mac's resource fork")
    assert (probabilities(folder) == clean).all()


def test_class_names_stay_as_written(folder):
    (folder / "serve.yml").write_bytes(
        "\ufefflabels: [no, 007, 车道]\r\ncolors: [['1', 2, 3]]\r\n".encode()
    )
    classes = segserve.load(folder).classes
    assert [c.name for c in classes] == ["no", "007", "车道"]
    assert [c.color for c in classes] == [(1, 2, 3), (0, 128, 0), (128, 128, 0)]


def test_deploy_yaml_picks_among_several_onnx_files(folder):
    shutil.copy(
        Net().mix([[1, 0, 0]] * 5).save(folder.parent / "other") / "model.onnx",
        folder / "five.onnx",
    )
    assert "several .onnx files" in failure(folder)
    (folder / "deploy.yaml").write_text(CLEAN.replace("model.pdmodel", "five.onnx"))
    assert len(segserve.load(folder).classes) == 5


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        (
            "deploy.yaml",
            CLEAN.replace("Resize", "Resise"),
            'road/deploy.yaml: unknown transform "Resise" in step 1; did you mean "Resize"?',
        ),
        ("deploy.yaml", CLEAN.replace("target_size", "target"), 'did you mean "target_size"'),
        ("deploy.yaml", CLEAN.replace("std: [0.4", "std: [0"), "cannot be zero"),
        ("deploy.yaml", CLEAN.replace("0.4", ".nan"), "finite"),
        ("deploy.yaml", CLEAN.replace("  - type: N", "\t- type: N"), "not valid YAML on line 6"),
        ("deploy.yaml", (CLEAN + "# 预处理").encode("gbk"), "save it as UTF-8"),
        ("deploy.yaml", "DEPLOY:\n  USE_GPU: 1", "legacy"),
        ("deploy.yaml", "Deploy:\n  transforms: [{}]", "empty"),
        ("deploy.yaml", "", "no Deploy section"),
        ("deploy.yaml", "a: &a [*a, *a]", "too many values"),
        ("serve.yaml", "lables: [a]", 'unknown key "lables"; did you mean "labels"?'),
        ("serve.yaml", "labels: [a, b]", "3 classes"),
        ("serve.yaml", "graph_output: nothing", "not in the graph"),
        ("serve.yaml", "tile: [64, 64]\nstride: [80, 8]", "stride"),
        ("serve.yaml", "provider_options: {cdua: {}}", 'did you mean "cuda"'),
        ("model.onnx", "", "empty"),
        ("model.onnx", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.onnx", "<html>404</html>", "copy it again"),
    ],
)
def test_a_wrong_file_is_named_with_its_cure(folder, file, content, words):
    (folder / file).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert words in failure(folder)


def test_folder_with_only_paddle_files_points_to_add(folder):
    (folder / "model.onnx").rename(folder / "model.pdmodel")
    assert "segserve add" in failure(folder)


def test_yaml_never_runs_code(folder):
    (folder / "deploy.yaml").write_text(f"Deploy: !!python/object/apply:os.mkdir ['{folder}/ran']")
    assert "not valid YAML" in failure(folder)
    assert not (folder / "ran").exists()


numbers = st.integers(-2, 70_000) | st.floats() | st.sampled_from([1, 32, 0.5, "512", "1e10"])
values = st.recursive(
    st.none() | st.booleans() | numbers | st.text(max_size=5),
    lambda v: st.lists(v, max_size=3),
    max_leaves=4,
)
steps = st.sampled_from(sorted(TRANSFORMS)).flatmap(
    lambda name: st.fixed_dictionaries(
        {"type": st.just(name)},
        optional=dict.fromkeys(TRANSFORMS[name].model_fields, numbers | values),
    )
)


@settings(max_examples=500)
@given(
    st.lists(steps, max_size=3) | values,
    values,
    st.tuples(st.integers(1, 5000), st.integers(1, 5000)),
)
def test_any_deploy_yaml_is_refused_in_words_or_plans_a_real_size(transforms, shape, size):
    with suppress(ModelError):
        deploy = parse_deploy({"Deploy": {"transforms": transforms, "input_shape": shape}})
        assert min(Preprocessor(deploy.steps).network_size(Size(*size))) >= 1


@settings(max_examples=300)
@given(
    st.dictionaries(st.sampled_from([*Serve.model_fields, 1, None]), values, max_size=2) | values
)
def test_any_serve_yaml_is_refused_in_words_or_can_be_written_back(content):
    with suppress(ModelError):
        serve = parse_serve(content)
        assert (
            Serve.model_validate(
                {k: v for k, v in serve.model_dump(mode="json").items() if v is not None}
            )
            == serve
        )
