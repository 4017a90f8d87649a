"""Keeps the channels last from a decoder's sum of Resizes to its scores.

A decoder that fuses a pyramid ends in classifier(relu(resized levels + projected finest level)),
on the widest tensors of the network. As matrix products, those steps need no change of layout.
"""

from dataclasses import dataclass

import numpy as np

from segserve.runtime.optimize import convolution, layout
from segserve.runtime.optimize.convolution import Convolution
from segserve.runtime.optimize.graph import ShapedGraph


@dataclass(frozen=True)
class Head:
    """The layers between the sum of the resized levels and an output of the graph."""

    projection: Convolution
    classifier: Convolution


def after(graph: ShapedGraph, resized: str) -> Head | None:
    """The head that alone reads this tensor, if there is one."""
    add = graph.only_reader(resized)
    if not (add and add.op == "Add"):
        return None
    other = add.inputs[1] if add.inputs[0] == resized else add.inputs[0]
    projection = convolution.ending_at(graph, other)
    if not (projection and projection.is_pointwise and graph.only_reader(other)):
        return None
    relu = graph.only_reader(add.output)
    if not (relu and relu.op == "Relu"):
        return None
    classifier = convolution.starting_at(graph, graph.only_reader(relu.output))
    if not (classifier and classifier.is_pointwise and graph.is_output(classifier.output)):
        return None
    if any(map(graph.shape_is_read, (resized, other, add.output, relu.output))):
        return None
    return Head(projection, classifier)


def replace(graph: ShapedGraph, head: Head, resized: str) -> None:
    """Compute the head's scores from `resized`, which has the channels last."""
    projection, classifier = head.projection, head.classifier
    pixels = layout.add_channels_last(graph, projection.input)
    # A channel of ones lets the product add the bias, which saves a pass over the wide result.
    pixels = graph.add("Pad", pixels, [0, 0, 0, 0, 0, 0, 0, 1], np.array(1.0))
    weight = np.vstack([projection.weight[:, :, 0, 0].T, projection.bias])
    features = graph.add("Relu", graph.add("Add", resized, graph.add("MatMul", pixels, weight)))

    # onnxruntime fuses this Transpose into the MatMul, whose result has the channels first.
    rows = graph.add("Reshape", features, [0, -1, classifier.in_channels])
    columns = graph.add("Transpose", rows, perm=[0, 2, 1])
    scores = graph.add("MatMul", classifier.weight[:, :, 0, 0], columns)
    sides = graph.add("Gather", graph.add("Shape", features), [1, 2])
    target = graph.add("Concat", [0, classifier.out_channels], sides, axis=0)
    scores = graph.add("Reshape", scores, target)
    graph.replace(classifier.output, graph.add("Add", scores, classifier.bias[:, None, None]))
