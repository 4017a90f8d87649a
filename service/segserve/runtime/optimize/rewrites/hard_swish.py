"""Spells x * clip(x + 3, 0, 6) / 6 as x * HardSigmoid(x), and likewise the gate by itself.

Exporters write four nodes below opset 14. They have no blocked kernels, and HardSigmoid has.
"""

from segserve.runtime.graph.editor import Node
from segserve.runtime.optimize.graph import ShapedGraph


def apply(graph: ShapedGraph) -> int:
    changed = 0
    for clip in graph.nodes("Clip"):
        add = graph.producer(clip.inputs[0], "Add")
        reader = graph.only_reader(clip.output)
        if not (add and reader and graph.only_reader(add.output)):
            continue
        bounds = [_scalar(graph, name) for name in clip.inputs[1:]]
        sources = [name for name in add.inputs if _scalar(graph, name) != 3]
        if bounds != [0, 6] or len(sources) != 1:
            continue
        factors: list[str] = []
        last: Node | None = reader
        if reader.op == "Mul" and not _divides_by_six(graph, reader):
            factors = [name for name in reader.inputs if name != clip.output]
            last = graph.only_reader(reader.output)
        if not (last and _divides_by_six(graph, last) and graph.shape(clip.output).channels):
            continue
        gate = graph.add(
            "HardSigmoid", *sources, shape=graph.shape(clip.output), alpha=1 / 6, beta=0.5
        )
        graph.replace(last.output, graph.add("Mul", *factors, gate) if factors else gate)
        changed += 1
    return changed


def _scalar(graph: ShapedGraph, name: str) -> float | None:
    value = graph.constant(name)
    return float(value.item()) if value is not None and value.size == 1 else None


def _divides_by_six(graph: ShapedGraph, node: Node) -> bool:
    if node.op == "Div":
        return _scalar(graph, node.inputs[1]) == 6
    factors = (_scalar(graph, name) or 0 for name in node.inputs)
    return node.op == "Mul" and any(abs(6 * factor - 1) < 1e-6 for factor in factors)
