"""A polygon with holes as a single ring, for the formats that have no holes.

Each hole is reached by a cut of no width, which runs left from its leftmost corner to the nearest
ring. The cut lies inside the polygon, so the ring covers the same pixels under any fill rule.
"""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from segserve.imaging.arrays import Array
from segserve.work import Work


def as_one_ring(rings: list[Array], context: Work) -> Array:
    """`rings` are closed: the outline, then the holes."""
    if len(rings) == 1:
        return rings[0]
    rings = [rings[0], *sorted(map(_from_the_left, rings[1:]), key=lambda ring: ring[0, 0])]
    points, offsets = np.concatenate(rings), np.cumsum([0, *map(len, rings)])
    low, high = np.sort([points[:-1, 1], points[1:, 1]], axis=0)
    high[offsets[1:-1] - 1] = low[offsets[1:-1] - 1]  # No edge joins one ring to the next.
    cuts: dict[int, list[tuple[int, float, Array, int]]] = defaultdict(list)
    for number in range(1, len(rings)):
        context.check_cancelled()
        x, y = rings[number][0]
        earlier = slice(offsets[number])
        edges = np.flatnonzero(
            (low[earlier] <= y) & (y <= high[earlier]) & (low[earlier] < high[earlier])
        )
        start, step = points[edges], points[edges + 1] - points[edges]
        shares = (y - start[:, 1]) / step[:, 1]
        across = start[:, 0] + shares * step[:, 0]
        best = np.argmax(np.where(across <= x + 1e-9, across, -np.inf))
        owner = int(np.searchsorted(offsets, edges[best], "right")) - 1
        place = np.array([[across[best].round(3), y]])
        cuts[owner].append((edges[best] - offsets[owner], shares[best], place, number))

    def walk(number: int) -> Iterator[Array | int]:
        """A ring's points, with the number of each hole where the ring turns off to it."""
        done = 0
        for edge, _, place, hole in sorted(cuts[number], key=lambda cut: cut[:2]):
            yield from (rings[number][done : edge + 1], place, hole, place)
            done = edge + 1
        yield rings[number][done:]

    # A row of holes makes a chain that is too long for recursion.
    parts = []
    walks = [walk(0)]
    while walks:
        part = next(walks[-1], None)
        if part is None:
            walks.pop()
        elif isinstance(part, int):
            walks.append(walk(part))
        else:
            parts.append(part)
    return np.concatenate(parts)


def _from_the_left(ring: Array) -> Array:
    first = int(ring[:, 0].argmin())
    return np.concatenate([ring[first:-1], ring[: first + 1]])


def joined(rings: list[Array]) -> Array:
    """Separate closed rings as one, each reached by a cut of no width from the nearest corner so far."""
    whole = rings[0]
    for ring in rings[1:]:
        here = int(np.linalg.norm(whole[:-1] - ring.mean(axis=0), axis=1).argmin())
        there = int(np.linalg.norm(ring[:-1] - whole[here], axis=1).argmin())
        whole = np.concatenate([whole[: here + 1], ring[there:-1], ring[: there + 1], whole[here:]])
    return whole
