"""One file for each rewrite. A rewrite edits a Graph, and returns how many places it changed.

It must be right at every input size at which the original runs, so the measured height and width
of a tensor serve only to count work, unless `Graph.fixed_size` holds.
"""
