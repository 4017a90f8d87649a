"""A family is one file and one row. The toy here is known to nothing but this file."""

import cv2
import numpy as np
import onnx
import pytest
import yaml

import segserve
from parts.graphs import UNSCALED, Net
from parts.instances import mask_of
from segserve.configs.config import Config, Postprocess, Section
from segserve.configs.deploy import write_deploy
from segserve.errors import ModelError
from segserve.imaging.preprocess.transforms import Normalize
from segserve.models.folder import read_manifest
from segserve.predictors.instances import families
from segserve.predictors.instances.family import Decoding, Family, FamilyGraph
from segserve.predictors.instances.frame import positive, size_of
from segserve.results.instances import Instance

PHOTO = np.zeros((32, 48, 3), np.uint8)
PHOTO[4:12, 6:20, 0] = 255
PHOTO[20:30, 24:40, 2] = 153


class _Keys(Section):
    level: float


def read_metadata(metadata, source):
    if "toy_level" not in metadata:
        return None
    postprocess = Postprocess(family="toy", level=float(metadata["toy_level"]))
    return Config(source, (Normalize(mean=(0,), std=(1,)),), postprocess, ("red", "green", "blue"))


def load(manifest, model, run_trial):
    """Each channel is a class, and its one instance is where it is brighter than the level."""
    graph, shapes = run_trial(model)
    level = manifest.config.postprocess.family_keys(_Keys).level

    def decode(outputs, frame, criteria, work):
        for class_id, plane in enumerate(outputs[0][0]):
            if plane.max() > criteria.min_score:
                mask = positive(plane - np.float32(level), frame.tables(size_of(plane)))
                yield Instance(class_id, float(plane.max()), mask)

    return FamilyGraph(graph, Decoding(decode), shapes[0][1], manifest.labels)


TOY = Family(title="Toy", names=("toy",), keys=_Keys, load=load, read_metadata=read_metadata)


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.setattr(families, "FAMILIES", [*families.FAMILIES, TOY])
    net = Net()
    model = net.model([net.node("Relu", "x")])
    onnx.helper.set_model_props(model, {"toy_level": "0.5"})
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path


def test_a_family_in_one_row_is_recognised_and_served(toy):
    model = segserve.load(toy)
    png = cv2.imencode(".png", cv2.cvtColor(PHOTO, cv2.COLOR_RGB2BGR))[1].tobytes()
    red, blue = model.segment(png).instances
    assert (red["name"], blue["name"]) == ("red", "blue")
    assert (red["score"], blue["score"]) == pytest.approx((1, 0.6), abs=1e-3)
    np.testing.assert_array_equal(mask_of(red), PHOTO[..., 0] > 0)
    np.testing.assert_array_equal(mask_of(blue), PHOTO[..., 2] > 0)
    assert [item["name"] for item in model.segment(png, min_score=0.7).instances] == ["red"]


def test_its_own_keys_survive_in_a_deploy_yaml(toy):
    postprocess = read_manifest(toy, "toy").config.postprocess
    write_deploy(toy, read_manifest(toy, "toy").config, {})
    config = read_manifest(toy, "toy").config
    assert (config.source, config.postprocess) == ("deploy.yaml", postprocess)


def with_postprocess(folder, postprocess):
    content = {"Deploy": {"transforms": [UNSCALED]}, "Segserve": {"postprocess": postprocess}}
    (folder / "deploy.yaml").write_text(yaml.safe_dump(content))
    return folder


@pytest.mark.parametrize(
    ("postprocess", "words"),
    [
        ({"family": "toys"}, 'unknown family "toys"; did you mean "toy"'),
        ({"family": "toy", "level": "high"}, "level"),
        ({"family": "toy", "level": 1, "levels": 2}, 'unknown key "levels"'),
        ({"level": 1}, 'unknown key "level"'),
        ({"treshold": 0.5}, 'did you mean "threshold"'),
        ({"mask_queries": {"size": 0}}, "greater than 0"),
    ],
)
def test_a_wrong_family_or_key_is_refused(toy, postprocess, words):
    with pytest.raises(ModelError, match=f"toy/deploy.yaml: .*{words}"):
        read_manifest(with_postprocess(toy, postprocess), "toy")


@pytest.mark.parametrize(
    ("postprocess", "title"),
    [
        ({"family": "yolo_anchors"}, "Ultralytics"),
        ({"family": "yolo_rows"}, "Ultralytics"),
        ({"family": "rf_detr", "most_instances": 100}, "RF-DETR"),
        ({"mask_queries": {}}, "MaskFormer"),
        ({"mask_queries": {"size": 384}}, "MaskFormer"),
    ],
)
def test_the_spellings_in_stored_folders_find_their_family(toy, postprocess, title):
    config = read_manifest(with_postprocess(toy, postprocess), "toy").config
    assert title in families.family_of(config).title


def test_the_refusal_of_another_instance_model_lists_the_table(toy):
    (toy / "preprocessor_config.json").write_text('{"image_processor_type": "DetrImageProcessor"}')
    with pytest.raises(ModelError, match=r"those of Ultralytics, .*, RF-DETR and Toy$"):
        read_manifest(toy, "toy")
