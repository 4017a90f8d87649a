"""One file for each rewrite. A rewrite edits a ShapedGraph, and returns how many places it changed.

It must be right at every input size at which the original runs, so the measured height and width
of a tensor serve only to count work, unless `ShapedGraph.fixed_size` holds.
"""
