"""Regions that cross the borders of blocks, joined again. Only the unfinished ones are held."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import shapely

from segserve.geometry import Size, Window
from segserve.results.vectors.regions import SHAPELY_BYTES_PER_POINT, Regions
from segserve.work import Work

_BYTES_PER_PIECE = 3000  # These are its Python objects, and those of its edges.
_X, _Y = 0, 1


@dataclass(eq=False)
class _Piece:
    """The part of a region that lies in one block."""

    region: Regions
    block: Window
    open_borders: int = 0
    group: list["_Piece"] = field(default_factory=list)
    """The pieces that are known to be one region with it. They all share this list."""

    @property
    def nbytes(self) -> int:
        return _BYTES_PER_PIECE + sum(a.nbytes for a in (self.region.points, *self.region.offsets))


class Stitcher:
    """Takes the regions of blocks that come strip by strip, each strip from the top down."""

    def __init__(self, size: Size, connectivity: int, context: Work) -> None:
        self._size = size
        self._corners_join = connectivity == 8
        self._context = context
        self._edges: dict[tuple[int, int], list[tuple[int, int, int, _Piece]]] = defaultdict(list)
        """For each border, as an axis and a place: the class, start, end and piece of its edges."""

    def add(self, regions: Regions, block: Window) -> Regions:
        """Keep those that touch another block, and return the rest."""
        borders = [(_X, block.left), (_X, block.right), (_Y, block.top), (_Y, block.bottom)]
        pieces: dict[int, _Piece] = {}
        for axis, place in borders:
            if place in (0, self._size[axis]):
                continue
            on_it = regions.points[:, axis] == place
            on_it[:-1] &= on_it[1:]
            on_it[regions.offsets[0][1:] - 1] = False  # A ring's last point starts no edge.
            edges = np.flatnonzero(on_it)
            ends = np.sort(regions.points[[edges, edges + 1], 1 - axis], axis=0)
            owners = np.searchsorted(regions.starts, edges, "right") - 1
            for owner, start, stop in zip(owners.tolist(), *ends.tolist(), strict=True):
                if owner not in pieces:
                    pieces[owner] = piece = _Piece(regions.take(np.array([owner])), block)
                    piece.group.append(piece)
                    self._context.reserve(piece.nbytes)
                pieces[owner].open_borders += 1
                self._edges[axis, place].append((regions.of.id, start, stop, pieces[owner]))
        if not pieces:
            return regions
        return regions.take(np.setdiff1d(np.arange(len(regions)), list(pieces)))

    def finish(self, block: Window) -> Iterator[Regions]:
        """Call this after a block's last `add`. It yields the regions that are now whole."""
        closed = [(_Y, block.top)]
        if block.bottom == self._size.height:  # The strip ends, so its left border is complete.
            closed.append((_X, block.left))
        edges = [sorted(self._edges.pop(border, []), key=lambda e: e[:3]) for border in closed]
        for on_border in edges:
            self._link(on_border)
        groups = {id(piece.group): piece.group for on_border in edges for *_, piece in on_border}
        for group in groups.values():
            if not any(piece.open_borders for piece in group):
                yield from self._joined(group)

    def _link(self, edges: list[tuple[int, int, int, _Piece]]) -> None:
        """Joins the groups of pieces whose edges on a border overlap and have the same class."""
        last, reach = None, (-1, -1)
        for class_id, start, stop, piece in edges:
            piece.open_borders -= 1
            meets = (class_id, start) < reach or (self._corners_join and (class_id, start) == reach)
            if last and meets and piece.group is not last.group:
                shorter, longer = sorted((piece.group, last.group), key=len)
                longer += shorter
                for member in shorter:
                    member.group = longer
            if (class_id, stop) > reach:
                last, reach = piece, (class_id, stop)

    def _joined(self, group: list[_Piece]) -> Iterator[Regions]:
        parts = [piece.region for piece in group]
        held = sum(piece.nbytes for piece in group)
        blocks = [piece.block for piece in group]
        group.clear()  # The pieces refer to the list, and would otherwise wait for the collector.
        if len(parts) == 1:
            yield parts[0]
        else:
            with self._context.reserving(
                SHAPELY_BYTES_PER_POINT * sum(len(p.points) for p in parts)
            ):
                joined = parts[0].with_geometries(np.array([_union(parts, blocks)])).from_top_left()
                pixels = np.sum([part.pixels for part in parts], axis=0)
                scores = np.sum([part.scores for part in parts], axis=0)
                yield replace(
                    joined, points=joined.points.astype(np.intp), pixels=pixels, scores=scores
                )
        self._context.mark_unused(held)


def _union(parts: list[Regions], blocks: list[Window]) -> Any:
    """GEOS takes time in the square of a union's rings, so it gets only outlines that reach a border.

    A hole lies inside its block, and goes back into the polygon that its outline became part of.
    """
    geometries = np.concatenate([part.geometries() for part in parts])
    polygons, owners = shapely.get_parts(geometries, return_index=True)
    borders = np.array([(b.left, b.top, b.right, b.bottom) for b in blocks])[owners]
    reaching = (shapely.bounds(polygons) == borders).any(axis=1)
    rings, of = shapely.get_rings(polygons[reaching], return_index=True)
    is_hole = np.diff(of, prepend=-1) == 0
    merged = shapely.get_parts(shapely.union_all(shapely.polygons(rings[~is_hole])))
    # A point in each polygon's top left pixel shows which of the merged ones holds it.
    x, y = shapely.get_coordinates(shapely.get_point(rings[~is_hole], 0)).T + 0.5
    homes, points = shapely.STRtree(shapely.points(x, y)).query(merged, "contains")
    outer, indexes = shapely.get_rings(merged, return_index=True)
    indexes = np.append(indexes, homes[np.argsort(points)][of[is_hole]])
    order = np.argsort(indexes, kind="stable")
    whole = shapely.polygons(np.append(outer, rings[is_hole])[order], indices=indexes[order])
    return shapely.multipolygons(np.append(whole, polygons[~reaching]))
