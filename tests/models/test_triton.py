"""A model repository as Triton lays it out."""

import onnx
import pytest

import segserve
from parts.pictures import RED, flat
from parts.registry import Polled, add_version, saying, write_serve
from segserve.errors import ModelError, UnknownModel
from segserve.models import triton

OTHER_KEYS = """name: "version_policy: { all {} } # no comment"
# version_policy: { specific: { versions: [2] } }
input [ { name: "x" data_type: TYPE_FP32 dims: [ 3, -1, -1 ] } ]
"""


@pytest.fixture
def road(tmp_path):
    for number in (1, 2):
        add_version(tmp_path / "road", number, number)
    (tmp_path / "road/config.pbtxt").write_text("version_policy: { specific: { versions: [1] } }")
    return tmp_path / "road"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("policy", "allowed"),
    [
        ("", [1, 2, 10]),
        ("version_policy {}", [1, 2, 10]),
        ("version_policy: { all: {}}", [1, 2, 10]),
        ("version_policy: { latest: { num_versions: 2}}", [2, 10]),
        ("version_policy { latest { num_versions: 7 } }", [1, 2, 10]),
        ("version_policy: { specific: { versions: [1,2, 5]}}", [1, 2]),
        ("version_policy {\r\n specific {\r\n versions: 1 # or 2\r\n versions: 10 } }", [1, 10]),
        ("version_policy < specific < versions: 2; >, >", [2]),
    ],
)
def test_policy_in_any_spelling(tmp_path, policy, allowed, encoding):
    (tmp_path / triton.FILE).write_text(OTHER_KEYS + policy, encoding)
    assert triton.allowed_versions(tmp_path / triton.FILE, [10, 1, 2]) == allowed


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        ("{ specific: { versions: [1", "cannot be read"),
        ("{ specific: { version: 1 } }", "cannot be read"),
        ("{ newest: {} }", "cannot be read"),
        ("{ specific: { versions: [3] } }", "allows no version"),
        ("{ latest: { num_versions: 0 } }", "allows no version"),
    ],
)
def test_policy_that_cannot_be_followed_is_refused(road, policy, words):
    (road / triton.FILE).write_text(f"version_policy: {policy}")
    with pytest.raises(ModelError, match=f"config.pbtxt: .*{words}"):
        segserve.load(road)


def test_python_reaches_a_version_that_is_held_back_only_by_its_path(road):
    assert [segserve.load(at).segment(flat(RED)).mask[0, 0] for at in (road, road / "2")] == [1, 2]
    with pytest.raises(UnknownModel, match="version_policy"):
        segserve.load(f"{road}@2")


def test_server_follows_the_policy_unless_serve_yaml_names_a_version(road):
    with Polled(road.parent) as polled:
        polled.settle()
        assert polled.ask("road")[0] == 1
        with pytest.raises(UnknownModel, match="version_policy"):
            polled.ask("road@2")
        (road / triton.FILE).write_text("version_policy: { latest: { num_versions: 1 } }")
        polled.settle()
        assert [model.version for model in polled.registry.models] == [2]
        write_serve(road, version=1)
        polled.settle()
        assert (polled.ask("road")[0], polled.ask("road@2")[0]) == (1, 2)


def test_graph_in_a_folder_of_its_own_name_is_read_and_watched(road):
    def save(answer):
        (inner / "weights").unlink(missing_ok=True)
        apart = {"save_as_external_data": True, "location": "weights", "size_threshold": 0}
        onnx.save(saying(answer).model(), inner / "model.onnx", **apart)

    inner = road / "1/model.onnx"
    inner.unlink()
    inner.mkdir()
    save(0)
    write_serve(road / "1", labels=[*"abc"])
    with Polled(road.parent) as polled:
        polled.settle()
        assert polled.ask("road") == (1, 0, "a")
        save(2)
        polled.settle()
        assert polled.ask("road") == (1, 2, "c")
