"""Joining tiles' instances, with a perfect model: it gives each connected piece that a tile shows."""

from contextlib import nullcontext
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from parts.scenes import scene
from segserve.geometry import Size, Window
from segserve.imaging.tiles import Grid
from segserve.predictors.instances.merging import Merger
from segserve.results.instances import Instance, Mask

TILE = Size(128, 96)


def pieces(plane, class_id=0, score=0.9):
    count, labels = cv2.connectedComponents(plane.astype(np.uint8))
    return [Instance(class_id, score, Mask.of(labels == label)) for label in range(1, count)]


def perfect(numbers):
    def model(window):
        seen = numbers[window.slices]
        return [piece for n in np.unique(seen[seen > 0]) for piece in pieces(seen == n)]

    return model


def merged(model, size, stride=(96, 72), tile=TILE):
    held = []
    work = SimpleNamespace(
        reserve=held.append,
        mark_unused=lambda size: held.append(-size),
        reserving=nullcontext,
        check_cancelled=lambda: None,
    )
    grid = Grid(size, tile, Size(*stride))
    merger = Merger(grid, work)
    found = []
    for row, next_top in enumerate([*grid.tops[1:], None]):
        for column in range(len(grid.lefts)):
            tile = grid.at(row, column)
            merger.add(tile, [item.moved(*tile.window[:2]) for item in model(tile.window)])
        found += merger.finish_row(next_top)
    assert sum(held) == 0
    return found


def assert_each_once_and_whole(numbers, stride):
    size = Size(*numbers.shape[::-1])
    found = merged(perfect(numbers), size, stride)
    drawn = [numbers == n for n in np.unique(numbers[numbers > 0])]
    assert len(found) == len(drawn)
    assert {i.mask.whole(size).tobytes() for i in found} == {mask.tobytes() for mask in drawn}
    assert sum(item.mask.pixels for item in found) == np.count_nonzero(numbers)


@pytest.mark.parametrize("stride", [(96, 72), (120, 88), (64, 48), (40, 30)])
@pytest.mark.parametrize("seed", range(2))
def test_touching_objects_of_one_class_come_once_and_whole(stride, seed):
    _, numbers, _ = scene(500, 400, 70, (8, 24), seed)
    for number in range(1, 71):  # A shape that a later one cuts in two is no longer one object.
        if len(pieces(numbers == number)) > 1:
            numbers[numbers == number] = 0
    assert_each_once_and_whole(numbers, stride)


@pytest.mark.parametrize("stride", [(96, 72), (120, 88), (126, 94), TILE, (40, 30)])
def test_objects_longer_than_a_tile_come_once_and_whole(stride):
    numbers = np.zeros((700, 600), np.int32)
    numbers[10:30, 5:590], numbers[30:45, 40:560] = 1, 2  # They touch along their whole length.
    numbers[60:690, 110:135], numbers[60:690, 135:150] = 3, 4
    cv2.circle(numbers, (380, 240), 150, 5, 12)
    numbers[200:280, 340:420] = 6  # The ring goes round it.
    arms = np.array([(170, 440), (560, 450), (560, 470), (170, 480)])
    cv2.polylines(numbers, [arms], False, 7, 8)
    cv2.line(numbers, (180, 520), (420, 690), 8, 9)
    assert_each_once_and_whole(numbers, stride)


def test_object_that_fills_whole_tiles_is_one():
    numbers = np.ones((300, 400), np.int32)
    numbers[100:130, 100:130] = 2
    assert_each_once_and_whole(numbers, (96, 72))


def test_object_whose_class_the_tiles_dispute_comes_once():
    plane = np.zeros((96, 224), bool)
    plane[20:40, 102:122] = True

    def model(window):
        return pieces(plane[window.slices], *((1, 0.9) if window.left else (0, 0.6)))

    assert [(item.class_id, item.score) for item in merged(model, Size(224, 96))] == [(1, 0.9)]


def test_object_that_lies_on_one_of_another_class_stays():
    coat, person = np.zeros((2, 96, 224), bool)
    person[20:60, 60:170], coat[20:55, 80:150] = True, True

    def model(window):
        return pieces(person[window.slices], 0) + pieces(coat[window.slices], 1)

    found = {item.class_id: item.mask.bounds for item in merged(model, Size(224, 96))}
    assert found == {0: Window(60, 20, 110, 40), 1: Window(80, 20, 70, 35)}


def test_sliver_that_lumps_two_objects_does_not_join_them():
    numbers = np.zeros((96, 224), np.int32)
    numbers[20:40, 118:160], numbers[40:58, 118:160] = 1, 2

    def model(window):
        return perfect(numbers if window.left else np.sign(numbers))(window)

    assert sorted(item.mask.pixels for item in merged(model, Size(224, 96))) == [18 * 42, 20 * 42]


def test_masks_that_stop_short_of_a_seam_with_no_overlap_are_one_object():
    numbers = np.zeros((320, 640), np.int32)
    numbers[50:250, 200:317], numbers[50:250, 321:450] = 1, 1
    tile = Size(320, 320)
    (found,) = merged(perfect(numbers), Size(640, 320), tile, tile)
    assert found.mask.pixels == np.count_nonzero(numbers)
