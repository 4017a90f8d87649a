"""The optimised graph for a provider's configuration."""

from segserve.geometry import Size
from segserve.runtime.graph.image_graph import ImageGraph
from segserve.runtime.optimize.optimizer import Optimized, optimize
from segserve.runtime.providers import ProviderConfig


def fastest(graph: ImageGraph, usual: Size | None, target: ProviderConfig) -> Optimized:
    return optimize(graph, usual, target.provider.name, target.is_exact)
