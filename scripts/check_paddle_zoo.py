"""Compare segserve's masks with PaddleSeg's across its zoo: check_paddle_zoo.py OUT [NAME...]

Run it with a Python that has paddleseg. Paddle 2 exports .pdmodel, and Paddle 3 exports .json.
The `segserve` and the `paddle2onnx` on PATH are the ones that get checked. Exports stay in
OUT/exports, so a second run with another converter does not make them again. A NAME may end in
a fixed input size, as in pspnet-224x160.
"""

import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ["PADDLESEG_EXPORT_STAGE"] = "True"

# isort: off
import sklearn.cluster  # noqa: F401  Paddle 2.6 crashes on import unless this comes first.
import cv2
import numpy as np
import paddle
import yaml
from paddleseg import models, transforms
from paddleseg.core import infer
from paddleseg.deploy.export import WrappedModel
from paddleseg.models import backbones
from PIL import Image

# isort: on
IMAGES = Path(__file__).parents[1] / "tests/golden/images"
PHOTOS = (IMAGES / "chelsea.png", IMAGES / "astronaut.png")
CLASSES, LEAST_AGREEMENT, LARGEST_CLASS = 7, 0.9995, 0.9
# The two photos get different sizes, 384x256 and 256x256, which a dynamic export must both take.
RESIZE = {"type": "Resize", "target_size": [512, 256], "keep_ratio": True, "size_divisor": 64}
ZOO = {
    "pp-liteseg": lambda: models.PPLiteSeg(CLASSES, backbones.STDC1()),
    "pp-mobileseg": lambda: models.PPMobileSeg(
        CLASSES, backbones.MobileSeg_Tiny(out_feat_chs=[32, 64, 128])
    ),
    "pp-mobileseg-base": lambda: models.PPMobileSeg(
        CLASSES, backbones.MobileSeg_Base(inj_type="AAMSx8", out_feat_chs=[64, 128, 192])
    ),
    "topformer": lambda: models.TopFormer(CLASSES, backbones.TopTransformer_Tiny()),
    "segformer": lambda: models.SegFormer(CLASSES, backbones.MixVisionTransformer_B0(), 256),
    "ocrnet": lambda: models.OCRNet(CLASSES, backbones.HRNet_W18_Small_V1(), [0], 128, 64),
    "deeplabv3p": lambda: models.DeepLabV3P(CLASSES, backbones.ResNet18_vd(output_stride=16)),
    "unet": lambda: models.UNet(CLASSES),
    "bisenetv2": lambda: models.BiSeNetV2(CLASSES),
    "stdcseg": lambda: models.STDCSeg(CLASSES, backbones.STDC1()),
    "fcn-hrnet": lambda: models.FCN(CLASSES, backbones.HRNet_W18_Small_V1()),
    "pspnet": lambda: models.PSPNet(CLASSES, backbones.ResNet18_vd(), pp_out_channels=128),
    "pp-humansegv1-lite": lambda: models.PPHumanSegLite(CLASSES),
    "pp-humansegv2-lite": lambda: models.MobileSeg(
        CLASSES, backbones.MobileNetV3_large_x1_0(), [0, 1, 2, 3], arm_out_chs=[16, 32, 64, 128],
        seg_head_inter_chs=[16, 32, 32, 32], cm_out_ch=128, use_last_fuse=True,
    ),
    "rtformer": lambda: models.RTFormer(CLASSES, base_channels=32, head_channels=64),
    "u2netp": lambda: models.U2Netp(CLASSES),
    "fastscnn": lambda: models.FastSCNN(CLASSES),
    "ddrnet": lambda: models.DDRNet_23(num_classes=CLASSES),
    "upernet": lambda: models.UPerNet(CLASSES, backbones.ResNet18_vd(), [0, 1, 2, 3], 64),
}  # fmt: skip
# PaddleSeg exports RTFormer only at a fixed size. PSPNet's pools do not divide this one evenly.
USUAL = [*(name for name in ZOO if name != "rtformer"), "rtformer-320x256", "pspnet-224x160"]


def transformed(photo: Path, chain: list[dict]) -> dict:
    steps = [
        getattr(transforms, s["type"])(**{k: v for k, v in s.items() if k != "type"}) for s in chain
    ]
    return transforms.Compose(steps)({"img": str(photo), "gt_fields": []})


def randomise(net: paddle.nn.Layer) -> None:
    """Many weights start at zero, which would hide a fault in the branch that they scale."""
    random = np.random.default_rng(0)
    for weight in (p for p in net.parameters() if not p.stop_gradient):
        noise = random.normal(size=weight.shape)
        if weight.ndim > 1:
            values = noise / np.sqrt(np.prod(weight.shape[1:]))
        else:
            values = weight.numpy() + 0.1 * noise
        weight.set_value(values.astype(np.float32))


def calibrate(net: paddle.nn.Layer, chain: list[dict]) -> None:
    """Fit the batch norms and the classifiers to the photos, so that no class takes a whole mask."""

    def fit_norm(layer, inputs):
        values = inputs[0].numpy().swapaxes(0, 1).reshape(inputs[0].shape[1], -1)
        layer._mean.set_value(values.mean(axis=1))
        # The floor keeps a nearly constant channel from magnifying rounding errors.
        layer._variance.set_value(values.var(axis=1) + 0.1 * np.mean(values**2) + 1e-3)

    def centre_classes(layer, inputs):
        usual, weight = inputs[0].numpy().mean(axis=(0, 2, 3)), layer.weight.numpy()
        lead = layer.forward(inputs[0]).numpy().mean(axis=(0, 2, 3))
        shift = np.outer(lead, usual / (usual @ usual)) / weight[0, 0].size
        layer.weight.set_value(weight - shift[..., None, None].astype(np.float32))

    hooks = []
    for layer in net.sublayers():
        if hasattr(layer, "_variance"):
            hooks.append(layer.register_forward_pre_hook(fit_norm))
        elif isinstance(layer, paddle.nn.Conv2D) and layer.weight.shape[0] == CLASSES:
            hooks.append(layer.register_forward_pre_hook(centre_classes))
    pictures = [transformed(photo, chain)["img"].transpose(1, 2, 0) for photo in PHOTOS]
    batch = np.stack([cv2.resize(picture, pictures[0].shape[1::-1]) for picture in pictures])
    net(paddle.to_tensor(batch.transpose(0, 3, 1, 2)))
    for hook in hooks:
        hook.remove()


def export(name: str, folder: Path) -> None:
    """Write what tools/export.py would, and beside it the masks of tools/predict.py."""
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # PaddleSeg's log must stay out of the table.
    shape, resize = [-1, 3, -1, -1], RESIZE
    if name not in ZOO:
        name, size = name.rsplit("-", 1)
        width, height = map(int, size.split("x"))
        shape, resize = [1, 3, height, width], {"type": "Resize", "target_size": [width, height]}
    chain, net = [resize, {"type": "Normalize"}], ZOO[name]()
    net.eval()
    folder.mkdir(parents=True, exist_ok=True)
    with paddle.no_grad():
        randomise(net)
        calibrate(net, chain)
        for photo in PHOTOS:
            data = transformed(photo, chain)
            mask = infer.inference(net, paddle.to_tensor(data["img"][None]), data["trans_info"])[0]
            cv2.imwrite(str(folder / photo.name), mask.numpy()[0, 0].astype(np.uint8))
    whole = WrappedModel(net, "argmax")
    whole.eval()
    paddle.jit.save(whole, str(folder / "model"), [paddle.static.InputSpec(shape, "float32", "x")])
    deploy = {"model": "model.pdmodel", "params": "model.pdiparams", "transforms": chain}
    deploy |= {"input_shape": shape, "output_op": "argmax", "output_dtype": "int32"}
    (folder / "deploy.yaml").write_text(yaml.safe_dump({"Deploy": deploy}))


def segserve(*arguments: object) -> None:
    done = subprocess.run(["segserve", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr.strip().splitlines()[-1])


def agreement(folder: Path, store: Path) -> float:
    """The share of pixels with PaddleSeg's label, on the photo where it is lowest."""
    wanted = [np.array(Image.open(folder / photo.name)) for photo in PHOTOS]
    if any(np.bincount(mask.ravel()).max() > LARGEST_CLASS * mask.size for mask in wanted):
        raise RuntimeError("PaddleSeg's mask is nearly one class, so it would prove nothing")
    segserve("add", folder, "--store", store, "--force")
    with TemporaryDirectory() as results:
        segserve("segment", *PHOTOS, "--model", store / folder.name, "-o", results)
        masks = [np.array(Image.open(Path(results, photo.name))) for photo in PHOTOS]
    return min(np.mean(ours == theirs) for ours, theirs in zip(masks, wanted, strict=True))


def main(out: Path, names: list[str]) -> int:
    print("| Architecture | Export | Pixels that agree |\n|---|---|---|", flush=True)
    failures = 0
    for name in names:
        folder = out / "exports" / name
        try:
            if not (folder / "deploy.yaml").exists():
                # Some of PaddleSeg's backbones cannot be built twice in one process.
                with ProcessPoolExecutor(1) as pool:
                    pool.submit(export, name, folder).result()
            share = agreement(folder, out / "store")
            result = f"{share:.3%}"
        except Exception as error:
            share, result = 0, f"failed: {' '.join(str(error).split())[-600:]}"
        failures += share < LEAST_AGREEMENT
        forms = [f"`{end}`" for end in (".pdmodel", ".json") if (folder / f"model{end}").exists()]
        print(f"| {name} | {', '.join(forms)} | {result} |", flush=True)
    return 1 if failures else 0


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:] or USUAL))
