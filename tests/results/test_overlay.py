"""An overlay of instances shows each of them, whatever the photo's colours."""

import numpy as np
import pytest
from scipy import ndimage

from segserve.geometry import Size
from segserve.imaging.io.reader import Photo
from segserve.options import Options
from segserve.results import paint
from segserve.results.instances import Instance, Instances, Mask, colors
from segserve.results.spec import InstanceSpec


def overlay(masks, color, share=0.4):
    """The first mask has the best score."""
    size = Size(*masks[0].shape[::-1])
    spec = InstanceSpec(
        model="m",
        size=size,
        classes=(),
        chosen=None,
        options=Options(),
        source=size,
        georeference=None,
        has_nodata=False,
        dpi=None,
        background_id=1,
    )
    items = [Instance(0, 1 / rank, Mask.of(mask)) for rank, mask in enumerate(masks, 1)]
    photo = Photo(np.full((*size.shape, 3), color, np.uint8))
    return paint.instance_overlay(Instances(spec, items, photo=photo), share).astype(int)


def box(left, top, right, bottom, shape=(40, 60)):
    mask = np.zeros(shape, bool)
    mask[top:bottom, left:right] = True
    return mask


@pytest.mark.parametrize("color", [*colors(2), (0, 0, 0), (255, 255, 255), (128, 128, 128)])
@pytest.mark.parametrize(
    "masks",
    [
        [box(10, 10, 30, 30), box(30, 10, 50, 30)],
        [box(0, 0, 60, 40), box(20, 10, 40, 30)],
        [box(5, 5, 50, 35) & ~box(20, 15, 30, 25), box(0, 0, 0, 0)],
    ],
    ids=["touching", "one under another", "a hole, and an empty mask"],
)
def test_whole_border_of_each_instance_stands_out(masks, color):
    drawn = overlay(masks, color)
    for mask in masks:
        border = mask & ~ndimage.binary_erosion(mask)
        lightest = ndimage.maximum_filter(drawn * mask[..., None], (3, 3, 1))
        assert not drawn[border].any() and (lightest[border].max(axis=1) == 255).all()
    assert (drawn[~np.any(masks, axis=0)] == color).all()


def test_inside_is_tinted_and_no_opacity_leaves_the_photo():
    masks = [box(10, 10, 30, 30)]
    tinted = 0.6 * 100 + 0.4 * np.array(colors(1)[0])
    assert np.abs(overlay(masks, 100)[12:28, 12:28] - tinted).max() <= 0.5
    assert (overlay(masks, 100, share=0) == 100).all()


def test_outline_thickens_on_a_large_photo_but_not_round_a_small_object():
    shape = 100, 2400
    drawn = overlay([box(0, 0, 100, 100, shape), box(200, 45, 210, 55, shape)], 255)
    assert np.flatnonzero(~drawn[50].any(axis=1)).tolist() == [0, 1, 2, 97, 98, 99, 200, 209]
