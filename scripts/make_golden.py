"""Make a set of fixtures like tests/golden with the PaddleSeg package: make_golden.py OUT [MODEL...]

The photos, the transform chains and each model's deploy.yaml are read from tests/golden, whose
README lists the packages that this needs. Naming models makes only those, with the weights of
an earlier run.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

os.environ["PADDLESEG_EXPORT_STAGE"] = "True"

# isort: off
from sklearn.cluster import KMeans  # before Paddle 2.6, which otherwise crashes on import
import cv2
import numpy as np
import paddle
import yaml
from paddleseg import models, transforms
from paddleseg.core import infer
from paddleseg.utils import visualize

# isort: on
SPEC, OUT = Path(__file__).parents[1] / "tests/golden", Path(sys.argv[1])
CLASSES, PHOTOS = 5, ("chelsea", "astronaut")
NORMALIZE = {"type": "Normalize"}
# The old exporter's deploy.yaml does not record its tail.
OLD_TAILS = {"old_softmax": "softmax", "old_softmax_argmax": "softmax argmax"}
OPSET_13 = ("softmax", "logits_dynamic", "fixed_no_resize")
PADDLE_3 = ("pir_argmax", "pdmodel_via_p2o2")


def transformed(image: Path, chain: list[dict], channels: int = 3) -> dict:
    steps = [
        getattr(transforms, s["type"])(**{k: v for k, v in s.items() if k != "type"}) for s in chain
    ]
    return transforms.Compose(steps, img_channels=channels)({"img": str(image), "gt_fields": []})


def save(path: str, pixels: np.ndarray) -> None:
    (OUT / path).parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(OUT / path), pixels.astype(np.uint8))


def network() -> paddle.nn.Layer:
    """MobileSeg, trained briefly to tell colour clusters apart, so that its masks are smooth."""
    paddle.seed(0)
    widths = [32] * 3
    net = models.MobileSeg(
        CLASSES, models.backbones.ShuffleNetV2_x0_33(), cm_bin_sizes=[1], cm_out_ch=32,
        arm_out_chs=widths, seg_head_inter_chs=widths,
    )  # fmt: skip
    weights = OUT / "weights.pdparams"
    if not weights.exists():
        train(net)
        paddle.save(net.state_dict(), str(weights))
    net.set_dict(paddle.load(str(weights)))
    net.eval()
    return net


def train(net: paddle.nn.Layer) -> None:
    random, optimizer = (
        np.random.default_rng(0),
        paddle.optimizer.Adam(4e-3, parameters=net.parameters()),
    )
    photos = [
        transformed(SPEC / f"images/{name}.png", [NORMALIZE])["img"].transpose(1, 2, 0)
        for name in PHOTOS
    ]
    clusters = KMeans(CLASSES, n_init=2, random_state=0).fit(
        np.vstack([p[::8, ::8].reshape(-1, 3) for p in photos])
    )
    for _ in range(200):
        corners = random.integers(0, 200, (6, 2))
        crops = [photos[i % 2][y : y + 96, x : x + 96] for i, (y, x) in enumerate(corners)]
        labels = [
            clusters.predict(cv2.blur(crop, (13, 13)).reshape(-1, 3)).reshape(96, 96)
            for crop in crops
        ]
        logits = net(paddle.to_tensor(np.stack(crops).transpose(0, 3, 1, 2)))[0]
        paddle.nn.functional.cross_entropy(
            logits.transpose([0, 2, 3, 1]), paddle.to_tensor(np.stack(labels), "int64")
        ).backward()
        optimizer.step()
        optimizer.clear_grad()


class WithTail(paddle.nn.Layer):
    """A network with the softmax or argmax that an export adds."""

    def __init__(self, net: paddle.nn.Layer, tail: str, dtype: str) -> None:
        super().__init__()
        self.net, self.softmax, self.argmax, self.label_type = (
            net,
            "softmax" in tail,
            "argmax" in tail,
            dtype,
        )

    def forward(self, x):
        scores = self.net(x)[0]
        if self.softmax:
            scores = paddle.nn.functional.softmax(scores, axis=1)
        if self.argmax:
            scores = paddle.argmax(scores, axis=1, dtype=self.label_type)
        return [scores]


def predicted(net: paddle.nn.Layer, photo: str, chain: list[dict], **mode) -> np.ndarray:
    """What predict.py computes."""
    data = transformed(SPEC / f"images/{photo}.png", chain)
    run = infer.aug_inference if "scales" in mode else infer.inference
    with paddle.no_grad():
        return run(net, paddle.to_tensor(data["img"][None]), data["trans_info"], **mode)[0].numpy()[
            0, 0
        ]


def make_model(net: paddle.nn.Layer, name: str) -> None:
    folder = OUT / "models" / name
    folder.mkdir(parents=True, exist_ok=True)
    deploy = yaml.safe_load(
        Path(shutil.copy(SPEC / "models" / name / "deploy.yaml", folder)).read_text()
    )["Deploy"]
    shape, chain = deploy.get("input_shape", [-1, 3, -1, -1]), deploy["transforms"]
    if name == "fixed_no_resize":
        chain = [{"type": "Resize", "target_size": shape[:1:-1]}, *chain]
    for photo in PHOTOS:
        save(f"expected/{name}/{photo}.predict.png", predicted(net, photo, chain))

    # Kept, so that the newer converter can be given an older export.
    export = OUT / "paddle" / ("argmax_dynamic" if name == "pdmodel_via_p2o2" else name)
    if not export.exists():
        whole = WithTail(
            net, OLD_TAILS.get(name) or deploy["output_op"], deploy.get("output_dtype", "int64")
        )
        whole.eval()
        paddle.jit.save(
            whole, str(export / "model"), [paddle.static.InputSpec(shape, "float32", "x")]
        )
    flags = {
        "model_dir": export,
        "model_filename": "model.json" if (export / "model.json").exists() else "model.pdmodel",
        "params_filename": "model.pdiparams",
        "opset_version": 13 if name in OPSET_13 else 11,
        "save_file": folder / "model.onnx",
    } | ({"optimize_tool": None} if name in PADDLE_3 else {})
    converter = Path(sys.executable).with_name("paddle2onnx")
    subprocess.run([converter, *(f"--{key}={value}" for key, value in flags.items())], check=True)


def make_modes(net: paddle.nn.Layer) -> None:
    for name, mode in json.loads((SPEC / "expected/modes/modes.json").read_text()).items():
        for photo in PHOTOS:
            save(f"expected/modes/{photo}.{name}.png", predicted(net, photo, [NORMALIZE], **mode))
    labels, colors = (
        predicted(net, "chelsea", [NORMALIZE]).astype(np.uint8),
        visualize.get_color_map_list(256),
    )
    save(
        "expected/modes/chelsea.overlay.png",
        visualize.visualize(str(SPEC / "images/chelsea.png"), labels, colors, weight=0.6),
    )
    visualize.get_pseudo_color_map(labels, colors).save(OUT / "expected/modes/chelsea.pseudo.png")
    (OUT / "expected/modes/palette.json").write_text(
        json.dumps(np.reshape(colors, (-1, 3)).tolist())
    )


def matted(image: Path, chain: list[dict]) -> dict:
    """Matting is not on PyPI: its size rules are restated here, over PaddleSeg's resize of bytes."""
    pixels, undo = cv2.imread(str(image))[..., :: -1 if chain[0].get("to_rgb", True) else 1], []
    for step in chain[1:-1]:
        undo.append(("resize", pixels.shape[:2]))
        if unit := step.get("mult_int"):
            pixels = transforms.functional.resize(
                pixels, tuple(side - side % unit for side in pixels.shape[1::-1])
            )
        else:
            limited = max(
                step.get("min_short", 0), min(*pixels.shape[:2], step.get("max_short", 10**9))
            )
            pixels = transforms.functional.resize_short(pixels, step.get("short_size", limited))
    return {
        "img": transforms.Normalize()({"img": pixels})["img"].transpose(2, 0, 1),
        "trans_info": undo,
    }


def make_transforms() -> None:
    (OUT / "transforms").mkdir(exist_ok=True)
    for case in json.loads(
        Path(shutil.copy(SPEC / "transforms/cases.json", OUT / "transforms")).read_text()
    ):
        image, chain = SPEC / case["image"], case["transforms"]
        data = (
            matted(image, chain)
            if chain[0]["type"] == "LoadImages"
            else transformed(image, chain, case["channels"])
        )
        field = np.random.default_rng(0).normal(0, 2, (6, 6, 4)).astype(np.float32)
        logits = cv2.resize(
            field, data["img"].shape[:0:-1], interpolation=cv2.INTER_CUBIC
        ).transpose(2, 0, 1)[None]
        arrays = {"tensor": data["img"], "logits": logits}
        if case["name"] != "scale_padding":  # PaddleSeg cannot undo it
            scores, nearest = (
                infer.reverse_transform(
                    paddle.to_tensor(values), data["trans_info"], mode=mode
                ).numpy()[0]
                for values, mode in ((logits, "bilinear"), (logits.argmax(axis=1)[None], "nearest"))
            )
            arrays |= {
                "labels_bilinear": scores.argmax(axis=0).astype(np.uint8),
                "labels_nearest": nearest[0].astype(np.uint8),
                "margin": np.ptp(np.sort(scores, axis=0)[-2:], axis=0).astype(np.float16),
            }
        np.savez_compressed(OUT / f"transforms/{case['name']}.npz", **arrays)


if __name__ == "__main__":
    shutil.copytree(SPEC / "images", OUT / "images", dirs_exist_ok=True)
    trained = network()
    if not sys.argv[2:]:
        make_transforms()
        make_modes(trained)
    for model in sys.argv[2:] or sorted(
        {p.name for p in (SPEC / "models").iterdir()} - set(PADDLE_3)
    ):
        make_model(trained, model)
