"""Bare ONNX files under the names that rembg looks for, with the alpha of `rembg.remove`."""

import os
from pathlib import Path

import numpy as np
import torch
from fixture import PHOTOS, model_folder, record, rgb
from torch import Tensor, nn
from torch_parts import StandIn, balance, export

# isort: split
# The fixture module has switched onnxruntime's telemetry off by now.
import rembg


class Matte(nn.Module):
    """Its alpha stays well inside 0 to 1, so that rembg's stretch to the full range shows."""

    def __init__(self, side: int, outputs: int, sigmoid: bool) -> None:
        super().__init__()
        self.shrink, self.net = nn.AvgPool2d(side // 64), StandIn(1)
        self.grow = nn.Upsample((side, side), mode="bilinear")
        self.outputs, self.sigmoid = outputs, sigmoid

    def forward(self, pixels: Tensor) -> list[Tensor]:
        logit = self.grow(self.net(self.shrink(pixels)))
        # Only the first output is the alpha, so the others differ from it.
        logits = [logit, *(side - logit for side in range(1, self.outputs))]
        return [each.sigmoid() for each in logits] if self.sigmoid else logits


def make(preset: str, session_name: str, side: int, outputs: int, sigmoid: bool) -> None:
    name = f"rembg-{preset}"
    folder, net = model_folder(name), Matte(side, outputs, sigmoid)
    pixels = np.stack([rgb(photo).resize((side, side)) for photo in PHOTOS]) / 255 - 0.5
    tensors = torch.from_numpy(pixels).permute(0, 3, 1, 2).float().split(1)
    gain = 1 if preset == "isnet" else 4
    balance(net, net.net.head, lambda: [net(each * gain) for each in tensors], spread=0.7)
    names = [f"side{index}" for index in range(outputs)]
    export(net, tensors[0], folder / f"{session_name}.onnx", "input", names, dynamic=False)
    # rembg takes a file that it finds in this folder in place of its download.
    os.environ["U2NET_HOME"] = str(folder)
    session = rembg.new_session(session_name)

    def predict(photo: Path):
        return rembg.remove(rgb(photo), session=session, only_mask=True)

    record(name, predict, add=["--preset", preset], alpha=True)


if __name__ == "__main__":
    make("u2net", "u2net", 320, outputs=7, sigmoid=True)
    make("isnet", "isnet-general-use", 1024, outputs=6, sigmoid=True)
    make("birefnet", "birefnet-general", 1024, outputs=1, sigmoid=False)
