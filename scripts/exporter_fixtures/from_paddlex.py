"""Folders with a model.yml, with the masks of PaddleX's and PaddleRS's own `predict`."""

import importlib.abc
import importlib.machinery
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import MagicMock

import numpy as np
import yaml
from fixture import NAMES, PHOTOS, model_folder, record

# isort: off
import sklearn.metrics  # noqa: F401  Paddle 2.6 crashes if it is imported before scikit-learn.
import paddle
from paddle import nn
from paddle.nn import functional

# isort: on
# Training, pruning and detection import these, and some no longer install. Prediction calls none.
UNUSED = (
    "paddle.fluid", "paddleslim", "paddlehub", "pycocotools", "shapely", "lap", "motmetrics",
    "colorama", "chardet", "openpyxl", "xlwt", "skimage", "numba", "osgeo", "gdal", "geojson",
    "easydict", "munch", "natsort", "paddlex.ppdet", "paddlex.ppcls", "paddlers.models.ppdet",
    "paddlers.models.ppcls", "paddlers.models.ppgan",
)  # fmt: skip


class Placeholders(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers an import of an unused package with a placeholder."""

    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{unused}.") for unused in UNUSED):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__path__=[], __all__=[], __name__=spec.name)

    def exec_module(self, module):
        pass


class StandIn(nn.Layer):
    """Three convolutions in place of a real network, with the list of logits that PaddleSeg gives."""

    def __init__(self) -> None:
        super().__init__()
        paddle.seed(0)
        self.body = nn.Sequential(
            nn.Conv2D(3, 8, 3, 2, 1), nn.Tanh(), nn.Conv2D(8, 8, 3, 2, 1), nn.Tanh()
        )
        self.head = nn.Conv2D(8, len(NAMES), 1)

    def forward(self, pixels):
        logits = self.head(self.body(pixels))
        return [functional.interpolate(logits, paddle.shape(pixels)[2:], mode="bilinear")]

    def balance(self, tensor) -> None:
        """Give every class the same mean and spread, or one would win everywhere."""
        logits = self(paddle.to_tensor(tensor))[0]
        gain = 3 / logits.std((0, 2, 3))
        self.head.weight.set_value(self.head.weight * gain.reshape([-1, 1, 1, 1]))
        self.head.bias.set_value((self.head.bias - logits.mean((0, 2, 3))) * gain)


def convert(exported: Path, folder: Path) -> None:
    command = [
        Path(sys.executable).with_name("paddle2onnx"), "--model_dir", exported,
        "--model_filename", "model.pdmodel", "--params_filename", "model.pdiparams",
        "--opset_version", "11", "--save_file", folder / "model.onnx",
    ]  # fmt: skip
    subprocess.run(command, check=True)


def make(name: str, model, transforms, shape: list[int] | None = None) -> None:
    model.net, model.labels, model.test_transforms = StandIn(), NAMES, transforms
    model.net.balance(model._preprocess([str(PHOTOS[0])], transforms)[0])
    record(name, lambda photo: model.predict(str(photo))["label_map"], classes=NAMES)
    folder = model_folder(name)
    with tempfile.TemporaryDirectory() as scratch:
        model._export_inference_model(scratch, shape)
        [config] = Path(scratch).rglob("model.yml")
        (folder / config.name).write_bytes(config.read_bytes())
        convert(config.parent, folder)


def paddlex_2() -> None:
    import paddlex
    from paddlex import transforms as steps

    def unet():
        return paddlex.seg.UNet(len(NAMES), with_net=False)

    stretch = [steps.Resize([128, 160]), steps.Normalize()]
    make("paddlex2-fixed", unet(), steps.Compose(stretch), [128, 160])
    fit = [
        steps.ResizeByShort(130, 196, "CUBIC"),
        steps.Padding(size_divisor=32),
        steps.Normalize(),
    ]
    make("paddlex2-padded", unet(), steps.Compose(fit))


def paddlers() -> None:
    import paddlers
    from paddlers import transforms as steps

    normalize = steps.Normalize([0.5] * 3, [0.5] * 3, min_val=[10, 0, 20], max_val=[200, 255, 230])
    chain = steps.Compose([steps.ResizeByLong(170), normalize])
    make("paddlers", paddlers.tasks.UNet(num_classes=len(NAMES), with_net=False), chain)


class PaddleX1Tail(nn.Layer):
    """PaddleX 1 exports labels as N,H,W,1, and then probabilities as N,C,H,W."""

    def __init__(self, net: nn.Layer) -> None:
        super().__init__()
        self.net = net

    def forward(self, pixels):
        logits = self.net(pixels)[0]
        return logits.transpose([0, 2, 3, 1]).argmax(3).unsqueeze(3), functional.softmax(logits, 1)


def paddlex_1() -> None:
    """Its networks need Paddle 1, so only its transforms and its config writer run here."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    paddle.fluid = importlib.import_module("paddle.fluid")
    import paddlex
    from paddlex.seg import transforms as steps

    paddle.disable_static()
    model, net, folder = paddlex.seg.UNet(len(NAMES)), StandIn(), model_folder("paddlex1")
    chain = steps.Compose([steps.ResizeByLong(170), steps.Padding([192, 176]), steps.Normalize()])
    model.labels, model.test_transforms = NAMES, chain
    (folder / "model.yml").write_text(yaml.dump(model.get_model_info() | {"status": "Infer"}))

    def prepare(photo: Path):
        return model._preprocess([str(photo)], chain, model.model_type, "UNet")

    def predict(photo: Path) -> np.ndarray:
        tensor, history = prepare(photo)
        logits = net(paddle.to_tensor(tensor))[0].numpy()
        # Its label map interpolates class ids, so the mask is the best of the scores that it maps back.
        return model._postprocess([logits.argmax(1), logits], history)[0]["score_map"].argmax(2)

    net.balance(prepare(PHOTOS[0])[0][:, :, :110, :170])
    record("paddlex1", predict, classes=NAMES)
    with tempfile.TemporaryDirectory() as scratch:
        spec = paddle.static.InputSpec([None, 3, None, None], name="image")
        paddle.jit.save(PaddleX1Tail(net), f"{scratch}/model", [spec])
        convert(Path(scratch), folder)


if __name__ == "__main__":
    sys.meta_path.insert(0, Placeholders())
    {"paddlex1": paddlex_1, "paddlex2": paddlex_2, "paddlers": paddlers}[sys.argv[2]]()
