"""What a semantic model's plan reserves, against what its worst requests are measured to take."""

import numpy as np
import pytest

from parts.graphs import Net, many_classes
from parts.pictures import encode, noise
from scheduling.test_memory import SLACK_MB, gauge


def coarse(classes, shape=(None, 3, None, None)):
    """A network that needs so little memory that it hides no other step's."""
    weights = np.random.default_rng(0).uniform(-80, 80, (classes, 3))
    return Net(shape).shrink(8).mix(weights).enlarge()


def repeated(shape=(None, 3, None, None), times=(1, 6, 1, 1)):
    """Eighteen classes, from a network that holds nothing but its output."""
    return Net(shape).then("Tile", list(times))


def over_budget(folder, cases):
    """`cases` gives each name a network, the size of an image of noise, and options."""
    listed = []
    for index, (net, size, options) in enumerate(cases.values()):
        image = folder / f"{size[0]}x{size[1]}.bmp"
        if not image.exists():
            image.write_bytes(encode(noise(*size), "BMP"))
        model = net.save(folder / str(index))
        listed.append({"model": model, "image": image, "options": options, "via": "http"})
    results = dict(zip(cases, gauge(*listed), strict=True))
    return {
        name: result
        for name, result in results.items()
        if result["error"] or result["used"] - SLACK_MB > result["reserved"]
    }


@pytest.mark.slow
def test_photo_of_26_megapixels_takes_no_more_than_it_reserves(tmp_path):
    size = (6240, 4160)
    cases = {
        "one pass": (coarse(19), size, {}),
        "one channel": (coarse(1), size, {"threshold": 0.4}),
        "mirrored": (coarse(2), size, {"flip": "vertical"}),
        "shrunk": (coarse(2), size, {"scales": "0.25"}),
        "one tile, shrunk": (coarse(2, (1, 3, 256, 2048)), size, {"tile": 6240}),
    }
    assert not over_budget(tmp_path, cases)


@pytest.mark.slow
def test_tiles_flips_and_scales_together_take_no_more_than_they_reserve(tmp_path):
    size, long = (900, 700), (4000, 400)
    cases = {
        "small scale first": (repeated(), size, {"tile": 256, "scales": "0.5,2"}),
        "large scale first": (repeated(), size, {"tile": 256, "scales": "2,0.5"}),
        "everything": (repeated(), size, {"tile": 192, "scales": "0.5,1,1.5", "flip": "both"}),
        "whole": (repeated(), size, {"scales": "0.5,1,1.5", "flip": "both"}),
        "short stride": (repeated(), size, {"tile": 256, "stride": 32}),
        "one row": (repeated(), long, {"tile": 400, "stride": 50}),
        "one row, two scales": (repeated(), long, {"tile": 400, "scales": "0.25,1"}),
        "one column": (repeated(), long[::-1], {"tile": 400, "stride": 50, "flip": "vertical"}),
    }
    assert not over_budget(tmp_path, cases)


@pytest.mark.slow
def test_every_kind_of_graph_takes_no_more_than_it_reserves(tmp_path):
    size = (1600, 1200)
    cases = {
        "probabilities": (many_classes(19).softmax().then("Abs"), size, {}),
        "sigmoids": (repeated().then("Sigmoid").then("Clip", 0.0, 1.0), size, {}),
        "channels last": (repeated((1, None, None, 3), (1, 1, 1, 6)), size, {}),
        "float16": (Net().then("Cast", to=10).then("Tile", [1, 6, 1, 1]), size, {}),
        "fixed batch": (coarse(3, (8, 3, None, None)), size, {}),
        "cropped": (coarse(3).then("Slice", [0, 0], [-8, -8], [2, 3]), size, {}),
        "150 classes": (coarse(150), size, {"threshold": 0.5}),
        "min_area": (coarse(19), size, {"min_area": 50, "connectivity": 8}),
    }
    assert not over_budget(tmp_path, cases)
