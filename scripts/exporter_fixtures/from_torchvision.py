"""Bare ONNX files for the presets `torchvision` and `imagenet`."""

from pathlib import Path

import cv2
import numpy as np
import torch
from fixture import IMAGENET, PHOTOS, model_folder, record, rgb
from segmentation_models_pytorch.encoders import preprocess_input
from torch import Tensor
from torch.nn import functional
from torch_parts import StandIn, balance, export
from torchvision.models.segmentation import LRASPP_MobileNet_V3_Large_Weights


def make(name: str, tensor, names: tuple[str, str], flags: list[str]) -> None:
    net = StandIn(5, full_size=True)
    balance(net, net.head, lambda: [net(tensor(photo)) for photo in PHOTOS])
    export(net, tensor(PHOTOS[0]), model_folder(name) / "model.onnx", names[0], names[1:])

    def predict(photo: Path) -> Tensor:
        # Neither library has a inverse transform to the photo, so this is the one that their users write.
        logits = functional.interpolate(net(tensor(photo)), rgb(photo).size[::-1], mode="bilinear")
        return logits.argmax(1)[0]

    record(name, predict, add=flags)


def torchvision_tensor(photo: Path) -> Tensor:
    return LRASPP_MobileNet_V3_Large_Weights.DEFAULT.transforms(resize_size=130)(rgb(photo))[None]


def smp_tensor(photo: Path) -> Tensor:
    # smp leaves the resize to albumentations, which calls OpenCV on the bytes.
    resized = cv2.resize(np.array(rgb(photo)), (160, 128))
    pixels = preprocess_input(resized, input_range=[0, 1], **IMAGENET)
    return torch.from_numpy(pixels).permute(2, 0, 1)[None].float()


if __name__ == "__main__":
    make(
        "torchvision",
        torchvision_tensor,
        ("input", "out"),
        ["--preset", "torchvision", "--size", "130"],
    )
    make("smp", smp_tensor, ("input", "output"), ["--preset", "imagenet", "--size", "160x128"])
