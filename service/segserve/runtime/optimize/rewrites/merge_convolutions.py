"""Merges a 1x1 convolution into the convolution before it, where no activation lies between."""

import numpy as np

from segserve.runtime.optimize import convolution
from segserve.runtime.optimize.graph import ShapedGraph


def apply(graph: ShapedGraph) -> int:
    merged = 0
    for node in graph.nodes("Conv"):
        second = convolution.starting_at(graph, node)
        if not (second and second.is_pointwise and graph.only_reader(second.input)):
            continue
        first = convolution.ending_at(graph, second.input)
        if not first or first.groups > 1:
            continue
        inputs = first.in_channels * first.taps
        middle = second.in_channels
        outputs = second.out_channels
        # A narrow layer between two wide ones is cheaper than their product. The margin allows
        # for kernels that round channels up.
        if inputs * outputs > 0.75 * middle * (inputs + outputs):
            continue
        mix = second.weight[:, :, 0, 0].astype(np.float64)
        weight, bias = np.tensordot(mix, first.weight, 1), mix @ first.bias + second.bias
        graph.replace(second.output, first.add_like(graph, first.input, weight, bias))
        graph.redirect_shape(first.output, second.output, axis=1)
        merged += 1
    return merged
