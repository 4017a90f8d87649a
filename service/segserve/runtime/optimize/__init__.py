"""Rewrites a graph at load into one that gives the same result with less work."""

from segserve.runtime.optimize.optimizer import Optimized, fuse_attention, optimize

__all__ = ["Optimized", "fuse_attention", "optimize"]
