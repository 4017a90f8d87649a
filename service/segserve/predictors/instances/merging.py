"""Joins what overlapping tiles found, so that each object comes once and whole.

Two tiles found the same object if their masks agree in the zone that both tiles saw. That holds
however long the object is, and it does not hold for two objects that only touch.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, product

import cv2
import numpy as np

from segserve.geometry import Window
from segserve.imaging.arrays import Array
from segserve.imaging.tiles import Grid, Tile
from segserve.predictors.instances.frame import box_of
from segserve.results.instances import Box, Instance, Mask
from segserve.work import Work

_SAME_CLASS_IOU = 0.5
_OTHER_CLASS_IOU = 0.7  # Tiles may disagree on a class, but one object may also lie on another.
_MOSTLY = 0.8  # A cut mask with this share inside another is a fragment of the same object.
_RIMS_IN_A_TILE = 64
_GAP = 2  # Masks that are no more pixels apart than this touch.


@dataclass(eq=False)
class _Part:
    """An instance as one tile saw it."""

    instance: Instance
    tile: Tile
    is_cut: bool
    """Whether it reaches an edge of its tile beyond which the image goes on."""
    group: "_Group" = field(default_factory=dict)
    """All the parts of its object, itself included. They share this dictionary."""
    is_covered: bool = False
    """Whether another tile has a central part that holds most of it."""

    @property
    def mask(self) -> Mask:
        return self.instance.mask

    @property
    def is_central(self) -> bool:
        """Whether its middle lies in its tile's core, so that no other tile had a better view."""
        bounds = self.mask.bounds
        middle = Window(bounds.left + bounds.width // 2, bounds.top + bounds.height // 2, 1, 1)
        return middle.overlap(self.tile.core) is not None


_Group = dict[Tile, list[_Part]]


class Merger:
    """Takes the tiles' instances row by row, and gives each object once no later row can add to it."""

    def __init__(self, grid: Grid, work: Work) -> None:
        self._grid = grid
        self._work = work
        # A mask that a tile's edge cuts may stop this many pixels short of that edge.
        self._rim = max(2, min(grid.tile) // _RIMS_IN_A_TILE)
        self._recent: dict[Tile, list[_Part]] = {}
        """The parts of the tiles that a later tile may still meet."""
        self._open: list[_Part] = []
        self._links: list[tuple[bool, float, _Part, _Part]] = []

    def add(self, tile: Tile, instances: Iterable[Instance]) -> None:
        """Take one tile's instances, in the whole image's coordinates."""
        parts = []
        for instance in instances:
            self._work.reserve(instance.nbytes)
            parts.append(_Part(instance, tile, not self._sees_whole(tile, instance.mask.bounds)))
        if not parts:
            return
        parts = self._without_doubles(parts)
        for part in parts:
            part.group[tile] = [part]
        for neighbour in self._grid.tiles_over(tile.window.grown(1)):
            if neighbour in self._recent:
                self._compare(self._recent[neighbour], parts)
        self._recent[tile] = parts
        self._open += parts

    def finish_row(self, next_top: int | None) -> Iterator[Instance]:
        """The objects that are now complete. `next_top` is where the next row starts, if there is one."""
        # The surest links come first, and a link within a class before any between two.
        for _, _, one, other in sorted(self._links, key=lambda link: link[:2], reverse=True):
            _join(one.group, other.group)
        self._links = []

        def may_go_on(window: Window) -> bool:
            return next_top is not None and window.bottom + self._rim > next_top

        self._recent = {t: parts for t, parts in self._recent.items() if may_go_on(t.window)}
        groups = {id(part.group): part.group for part in self._open}
        self._open = []
        for group in groups.values():
            parts = list(chain.from_iterable(group.values()))
            if any(may_go_on(part.mask.bounds) for part in parts):
                self._open.append(parts[0])
                continue
            self._work.check_cancelled()
            found = self._object_of(parts)
            self._release(parts)
            group.clear()  # Its parts refer to it, so they would wait for the garbage collector.
            if found:
                yield found

    def _without_doubles(self, parts: list[_Part]) -> list[_Part]:
        """A model may give an object twice, above all where an edge cuts it. The best score stays."""
        parts = sorted(parts, key=lambda part: -part.instance.score)
        doubles = set()
        for better, worse in self._near(parts, parts, only_later=True):
            if better not in doubles and worse not in doubles and _is_double(better, worse):
                doubles.add(worse)
        self._release(doubles)
        return [part for part in parts if part not in doubles]

    def _near(
        self, ones: list[_Part], others: list[_Part], only_later: bool = False
    ) -> Iterator[tuple[_Part, _Part]]:
        """The pairs whose bounds nearly meet. `only_later` gives each pair within one list once."""
        bounds = np.array([part.mask.bounds.grown(self._rim) for part in others])
        starts, stops = bounds[:, :2], bounds[:, :2] + bounds[:, 2:]
        for place, one in enumerate(ones):
            self._work.check_cancelled()
            own = one.mask.bounds.grown(self._rim)
            meets = ((starts < (own.right, own.bottom)) & (stops > own[:2])).all(axis=1)
            if only_later:
                meets[: place + 1] = False
            for index in np.flatnonzero(meets):
                yield one, others[index]

    def _release(self, parts: Iterable[_Part]) -> None:
        self._work.mark_unused(sum(part.instance.nbytes for part in parts))

    def _sees_whole(self, tile: Tile, bounds: Window) -> bool:
        needed = bounds.grown(self._rim).overlap(Window.whole(self._grid.size))
        return needed is not None and needed.overlap(tile.window) == needed

    def _compare(self, earlier: list[_Part], later: list[_Part]) -> None:
        """Note which parts of two tiles show the same object."""
        first, second = earlier[0].tile.window, later[0].tile.window
        if not first.overlap(second) and first.left != second.left and first.top != second.top:
            return  # They meet only at a corner.
        zone = first.grown(self._rim).overlap(second.grown(self._rim))
        assert zone
        ones = [part for part in earlier if part.mask.bounds.overlap(zone)]
        others = [part for part in later if part.mask.bounds.overlap(zone)]
        if not (ones and others):
            return
        for one, other in self._near(ones, others):
            _note_cover(one, other)
            same_class = one.instance.class_id == other.instance.class_id
            iou = _agreement(one, other, self._rim)
            if iou >= (_SAME_CLASS_IOU if same_class else _OTHER_CLASS_IOU):
                self._links.append((same_class, iou, one, other))

    def _object_of(self, group: list[_Part]) -> Instance | None:
        # What lies only in a tile's margin was seen better by the next tile.
        parts = [part for part in group if part.mask.bounds.overlap(part.tile.core)]
        if not parts:
            return None
        # Otherwise an object near a seam would get the doubles of every tile that saw it.
        if all(part.is_covered and not part.is_central for part in parts):
            return None
        bounds = Window.around([part.mask.bounds for part in parts])
        whole = [part.instance for part in parts if self._sees_whole(part.tile, bounds)]
        if whole:
            return max(whole, key=lambda instance: instance.score)
        with self._work.reserving(bounds.size.pixels // 8):
            return _united([part.instance for part in parts])


def _shared_pixels(one: Mask, other: Mask) -> int:
    both = one.bounds.overlap(other.bounds)
    return int(np.count_nonzero(one.over(both) & other.over(both))) if both else 0


def _is_double(better: _Part, part: _Part) -> bool:
    if part.instance.class_id != better.instance.class_id:
        return False
    shared = _shared_pixels(part.mask, better.mask)
    smaller = min(part, better, key=lambda each: each.mask.pixels)
    if smaller.is_cut and shared > _MOSTLY * smaller.mask.pixels:
        return True
    return shared > _SAME_CLASS_IOU * (part.mask.pixels + better.mask.pixels - shared)


def _note_cover(one: _Part, other: _Part) -> None:
    shared = _shared_pixels(one.mask, other.mask)
    for part, cover in ((one, other), (other, one)):
        if cover.is_central and 2 * shared > part.mask.pixels:
            part.is_covered = True


def _agreement(one: _Part, other: _Part, rim: int) -> float:
    """The IoU of two parts, in the zone that both of their tiles saw."""
    a, b = _in_zone(one, other, rim), _in_zone(other, one, rim)
    both = a & b
    shared = np.count_nonzero(both)
    if not shared:
        return 0
    if not (one.is_cut or other.is_cut):
        return float(shared / np.count_nonzero(a | b))
    # A bent object may cross the zone twice, and one tile may take its two arms for two objects.
    pieces: Array = cv2.connectedComponents(cv2.bitwise_or(a, b))[1]
    is_met = np.zeros(pieces.max() + 1, bool)
    is_met[pieces[both.view(bool)]] = True
    return float(shared / np.count_nonzero(is_met[pieces]))


def _in_zone(part: _Part, other: _Part, rim: int) -> Array:
    """A part's mask where both tiles see it. If they hardly overlap, its shadow on their seam."""
    own, theirs = part.tile.window, other.tile.window
    both = Window.around([part.mask.bounds, other.mask.bounds])
    spans = []
    seams = []
    for axis in (0, 1):
        mine, next_one, used = own.slices[axis], theirs.slices[axis], both.slices[axis]
        start, stop = max(mine.start, next_one.start), min(mine.stop, next_one.stop)
        if stop - start >= 2 * rim:
            start = max(start, used.start)
            spans.append(slice(start, max(start, min(stop, used.stop))))
            continue
        seams.append(axis)
        depth = max(stop - start, rim)
        start = mine.stop - depth if mine.start < next_one.start else mine.start
        spans.append(slice(start, start + depth))
    pixels: Array = part.mask.over(Window.of(*spans)).max(tuple(seams), keepdims=True, initial=0)
    return pixels


def _join(group: _Group, other: _Group) -> None:
    """Make two groups one, unless a tile saw both and told them apart."""
    if group is other:
        return
    smaller, larger = sorted((group, other), key=len)
    for tile, parts in smaller.items():
        if not all(_may_be_one(*pair) for pair in product(parts, larger.get(tile, ()))):
            return
    for tile, parts in smaller.items():
        larger.setdefault(tile, []).extend(parts)
        for part in parts:
            part.group = larger


def _may_be_one(one: _Part, other: _Part) -> bool:
    """Whether two instances of one tile may be arms of an object that meet outside it."""
    if not (one.is_cut and other.is_cut) or one.instance.class_id != other.instance.class_id:
        return False
    near = one.mask.bounds.grown(_GAP).overlap(other.mask.bounds.grown(_GAP))
    if not near:
        return True
    reach = cv2.dilate(one.mask.over(near), np.ones((2 * _GAP + 1, 2 * _GAP + 1), np.uint8))
    return not (reach & other.mask.over(near)).any()


def _united(instances: list[Instance]) -> Instance:
    """An object that no tile saw whole. Its larger parts have more say in its class and its score."""
    votes = Counter[int]()
    for instance in instances:
        votes[instance.class_id] += instance.mask.pixels
    [(class_id, pixels)] = votes.most_common(1)
    agreeing = (instance for instance in instances if instance.class_id == class_id)
    score = sum(instance.score * instance.mask.pixels for instance in agreeing) / pixels
    mask = Mask.union([instance.mask for instance in instances])
    return Instance(class_id, score, mask, _box_around([instance.box for instance in instances]))


def _box_around(boxes: list[Box | None]) -> Box | None:
    if None in boxes:
        return None
    table = np.array(boxes)
    return box_of(np.array([table[:, :2].min(axis=0), (table[:, :2] + table[:, 2:]).max(axis=0)]))
