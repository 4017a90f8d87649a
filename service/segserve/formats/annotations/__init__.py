"""Polygons in the files that labelling tools import."""

TOOL_NAMES = ("coco", "labelme", "yolo", "label-studio")
"""The keys of `labelling_tools.TOOLS`, for a flag's choices, which should not import shapely."""
