"""`output=regions`: the size and place of each connected region."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import cv2
import numpy as np

from segserve.formats.coordinates import Coordinates
from segserve.formats.documents import heading, prompt_entry
from segserve.imaging.arrays import Array
from segserve.results.prediction import Prediction
from segserve.results.spec import ResultSpec
from segserve.results.vectors.finding import find_regions
from segserve.results.vectors.regions import Regions


def document(prediction: Prediction) -> dict[str, Any]:
    """The reply, whose regions are made as they are read."""
    spec = prediction.spec
    coordinates = Coordinates(spec, prediction.context)
    listed = (
        entry
        for regions in find_regions(prediction)
        for entry in _entries(regions, spec, coordinates)
    )
    return {
        **heading(spec),
        **(coordinates.heading if coordinates.on_ground else {}),
        "regions": listed,
    }


def _entries(
    regions: Regions, spec: ResultSpec, coordinates: Coordinates
) -> Iterator[dict[str, Any]]:
    placed = coordinates.place(regions.points)
    starts = regions.starts[:-1]
    centres = _centres(regions)
    low, high = np.minimum.reduceat(placed, starts), np.maximum.reduceat(placed, starts)
    length, width = _sides(regions).round(3)
    columns = {
        "pixels": regions.pixels,
        "bbox": np.hstack([low, high - low]),
        # In pixels it is the mean column and row, as in scikit-image and OpenCV.
        "centroid": coordinates.place(centres) if coordinates.on_ground else centres - 0.5,
        "length": length,
        "width": width,
    }
    unknown = spec.kind.has_winner and spec.threshold is not None and regions.of is spec.classes[-1]
    if spec.has_scores and not unknown:
        columns["score"] = (regions.scores / regions.pixels).round(5)
    if coordinates.on_ground:
        in_metres = regions.with_points(coordinates.metres(regions.points))
        columns["area_m2"] = coordinates.areas(regions)
        columns["length_m"], columns["width_m"] = _sides(in_metres).round(6)
    about = {"class_id": regions.of.id, "name": regions.of.name, **prompt_entry(regions.prompt)}
    for row in zip(*(values.tolist() for values in columns.values()), strict=True):
        yield about | dict(zip(columns, row, strict=True))


def _centres(regions: Regions) -> Array:
    """By Green's theorem, which is exact in integers for edges that run along the axes."""
    x, y = regions.points.T
    moments = (
        regions.edge_sums(x[:-1] ** 2 * np.diff(y)),
        -regions.edge_sums(y[:-1] ** 2 * np.diff(x)),
    )
    centres: Array = np.transpose(moments) / (2 * regions.pixels[:, None])
    return centres


def _sides(regions: Regions) -> Array:
    """The longer and the shorter side of the smallest rotated rectangle around each region."""
    starts = regions.starts
    corners = np.repeat(regions.points[starts[:-1]], np.diff(starts), axis=0)
    points = (regions.points - corners).astype(np.float32)
    sides = [cv2.minAreaRect(points[start:stop])[1] for start, stop in pairwise(starts.tolist())]
    return np.sort(sides, axis=1).T[::-1]
