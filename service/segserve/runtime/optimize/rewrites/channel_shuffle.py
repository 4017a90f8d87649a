"""Spells ShuffleNet's channel shuffle as one Gather.

Exporters write a Reshape, a Transpose and a Reshape, and on a dynamic graph a dozen more nodes
that compute their shapes. In a small network those take a tenth of the time.
"""

import numpy as np

from segserve.runtime.optimize.graph import ShapedGraph


def apply(graph: ShapedGraph) -> int:
    changed = 0
    for transpose in graph.nodes("Transpose"):
        if transpose.attribute("perm") != [0, 2, 1, 3, 4]:
            continue
        split = graph.producer(transpose.inputs[0], "Reshape")
        join = graph.only_reader(transpose.output)
        if not (split and graph.only_reader(split.output) and join and join.op == "Reshape"):
            continue
        image = graph.shape(split.inputs[0])
        grouped = graph.shape(split.output).dims
        groups, members = grouped[1:3] if grouped else (0, 0)
        if not (groups and members and groups * members == image.channels):
            continue
        if grouped[0] != image.dims[0] or graph.shape(join.output) != image:
            continue
        order = np.arange(image.channels).reshape(groups, members).T.ravel()
        graph.replace(join.output, graph.add("Gather", split.inputs[0], order, axis=1))
        changed += 1
    return changed
