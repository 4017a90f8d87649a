"""What many prompts on a large photo reserve, against what they are measured to take."""

import cv2
import pytest

from parts import sam
from scheduling.test_memory import SLACK_MB, gauge


@pytest.mark.slow
def test_most_boxes_on_a_large_photo_take_no_more_than_they_reserve(tmp_path):
    model, image = tmp_path / "m", tmp_path / "photo.jpg"
    sam.sam_2(model, "samexporter")
    cv2.imwrite(image, cv2.resize(sam.two_discs()[0], (3000, 2000)))
    # Each box starts on the blue ground, so its mask spans the whole photo.
    boxes = [[2000 + index, 200, 500, 500] for index in range(256)]
    case = {"model": str(model), "image": str(image), "via": "http", "options": {"boxes": boxes}}
    (result,) = gauge(case)
    assert not result["error"]
    assert 150 < result["used"] <= result["reserved"] + SLACK_MB < 2 * result["used"]
