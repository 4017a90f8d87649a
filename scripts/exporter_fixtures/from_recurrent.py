"""Write the recurrent fixture's expected frames, by running its weights in torch.

Usage: python from_recurrent.py tests/fixtures/recurrent-matting. It needs torch, onnx, av and Pillow.
"""

import sys
from itertools import pairwise
from pathlib import Path

import av
import onnx
import torch
from PIL import Image
from torch import nn
from torch.nn import functional

CHANNELS = (6, 8, 10, 12)
RATIOS = {"wide": 0.5, "tall": 1.0, "large": 0.8}


def resized_like(tensor, other):
    return functional.interpolate(tensor, other.shape[2:], mode="bilinear")


class Matting(nn.Module):
    """Four strided layers, and a gated state at each of their sizes."""

    def __init__(self):
        super().__init__()
        inputs = (3, *CHANNELS[:-1])
        self.encoders = nn.ModuleList(
            nn.Conv2d(before, after, 3, 2, 1)
            for before, after in zip(inputs, CHANNELS, strict=True)
        )
        self.gates = nn.ModuleList(nn.Conv2d(2 * count, 2 * count, 3, 1, 1) for count in CHANNELS)
        self.laterals = nn.ModuleList(
            nn.Conv2d(coarse, fine, 1) for fine, coarse in pairwise(CHANNELS)
        )
        self.head = nn.Conv2d(CHANNELS[0], 4, 3, 1, 1)

    def forward(self, source, states, ratio):
        layer = functional.interpolate(source, scale_factor=ratio, mode="bilinear") * 4 - 2
        features = []
        for encoder in self.encoders:
            layer = functional.leaky_relu(encoder(layer), 0.1)
            features.append(layer)

        new_states = []
        for level in reversed(range(len(CHANNELS))):
            layer = features[level]
            if new_states:
                layer = layer + resized_like(self.laterals[level](new_states[0]), layer)
            state = states[level].expand_as(layer)
            update, candidate = self.gates[level](torch.cat([layer, state], 1)).chunk(2, 1)
            update = update.sigmoid()
            new_states.insert(0, (1 - update) * state + update * candidate.tanh())

        head = resized_like(self.head(new_states[0]), source)
        foreground = (source + 0.2 * head[:, :3]).clamp(0, 1)
        alpha = (head[:, 3:] * 2 + 0.5).clamp(0, 1)
        return foreground, alpha, new_states


def with_weights_of(graph):
    layers = {"e": "encoders", "g": "gates", "u": "laterals", "o": "head"}
    weights = {}
    for tensor in onnx.load(graph).graph.initializer:
        letter, rest = tensor.name.split(".", 1)
        weights[f"{layers[letter]}.{rest}"] = torch.tensor(onnx.numpy_helper.to_array(tensor))
    network = Matting()
    network.load_state_dict(weights)
    return network


def save(planes, path):
    pixels = (planes[0] * 255).round().byte().permute(1, 2, 0).squeeze(2)
    Image.fromarray(pixels.numpy()).save(path)


@torch.no_grad()
def main(folder):
    network = with_weights_of(folder / "model.onnx")
    for clip, ratio in RATIOS.items():
        expected = folder / "expected" / clip
        expected.mkdir(parents=True, exist_ok=True)
        states = [torch.zeros(1, 1, 1, 1)] * len(CHANNELS)
        with av.open(folder / f"clips/{clip}.mkv") as video:
            for index, frame in enumerate(video.decode(video=0)):
                pixels = torch.tensor(frame.to_ndarray(format="rgb24"))
                source = pixels.permute(2, 0, 1)[None] / 255
                foreground, alpha, states = network(source, states, ratio)
                save(alpha, expected / f"pha-{index:02}.png")
        save(foreground, expected / f"fgr-{index:02}.png")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
