"""Options as users give them: repeated, nested or blank."""

import pytest

from segserve.options import Options

BOX = (1, 2, 30, 40)


@pytest.mark.parametrize(
    "given",
    [["1,2,30,40,1,2,30,40"], ["1,2,30,40", "1,2,30,40"], [[list(BOX)], "1,2,30,40", ""]],
    ids=["once", "twice", "nested and text"],
)
def test_each_box_counts_even_if_it_equals_another(given):
    assert Options.read(("boxes", value) for value in given).boxes == (BOX, BOX)


def test_each_point_counts_even_if_it_equals_another():
    assert Options.read([("points", "3,4"), ("points", "3,4")]).points == ((3, 4), (3, 4))


@pytest.mark.parametrize("empty", ["", []])
def test_empty_list_of_boxes_is_a_prompt_that_no_other_model_refuses(empty):
    options = Options.read([("boxes", empty)])
    assert options.boxes == () and options.changed == []
