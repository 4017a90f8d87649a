"""Moves an image between onnxruntime's blocked layout and one with the channels last."""

import numpy as np

from segserve.imaging.arrays import Array
from segserve.runtime.optimize.graph import ShapedGraph

CHANNELS_LAST = [0, 2, 3, 1]
CHANNELS_FIRST = [0, 3, 1, 2]


def add_channels_last(graph: ShapedGraph, image: str) -> str:
    # Without the Reshape, onnxruntime would move the Transpose past the nodes that follow.
    pixels = graph.add("Transpose", image, perm=CHANNELS_LAST)
    return graph.add("Reshape", pixels, [0, 0, 0, -1])


def add_blocked(graph: ShapedGraph, pixels: str, bias: Array) -> str:
    """An image with the channels first, from one that has them last, plus a bias for each.

    A Transpose is slow by itself. Before a Conv, even one that only adds the bias, it is fused
    into the conversion to the blocked layout, in which the readers then run.
    """
    channels = len(bias)
    # A constant target tells onnxruntime the channels, by which it chooses the later kernels.
    pixels = graph.add("Reshape", pixels, [0, 0, 0, channels])
    image = graph.add("Transpose", pixels, perm=CHANNELS_FIRST)
    return graph.add("Conv", image, np.ones((channels, 1, 1, 1)), bias, group=channels)
