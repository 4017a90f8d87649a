"""Polygons in the files that labelling tools import."""
