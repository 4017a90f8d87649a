"""The try-it page with instance and prompted models, in real Chromium and Firefox."""

import re
from urllib.parse import parse_qs

import numpy as np
import pytest
from PIL import Image

from parts.instances import FIXTURES, answers, mask_of
from parts.server import wait_for

pytest_plugins = ["parts.browser"]
pytestmark = [pytest.mark.tools, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
SHAPES, PHOTO = FIXTURES / "yolo-seg/photos/wide.png", FIXTURES / "hf-sam/photos/wide.png"
SIZE = 640, 427
CONTROL, SHIFT, ENTER, RIGHT, DOWN = "\ue009", "\ue008", "\ue007", "\ue014", "\ue015"


def press(page, start, end=None, kind="mouse"):
    """A click or a drag, between pixels of the photo."""
    places = [tuple(np.divide(place, SIZE)) for place in (start, end or start)]
    page.gesture("#mask", places[0], "down", places[1], "up", kind=kind)


def prompts(page):
    """Those in the page's command."""
    command = page.text("#curl")
    query = parse_qs(command.split("?")[1].split("'")[0]) if command else {}
    names = {"points", "negative_points", "boxes", "grid"} & set(query)
    return {name: [int(number) for number in query[name][0].split(",")] for name in names}


def pixel_edges(mask):
    """Each side between a pixel of the mask and one outside it, by its start and direction."""
    padded = np.pad(mask, 1)
    across = np.argwhere(padded[1:, 1:-1] != padded[:-1, 1:-1]).tolist()
    down = np.argwhere(padded[1:-1, 1:] != padded[1:-1, :-1]).tolist()
    return {(x, y, "h") for y, x in across} | {(x, y, "V") for y, x in down}


def path_edges(path):
    edges = set()
    for x, y, way, end in re.findall(r"M(\d+) (\d+)([hV])(\d+)", path):
        rows = [int(y)] if way == "h" else range(int(y), int(end))
        edges |= {(int(x), row, way) for row in rows}
    return edges


def test_instances_have_masks_outlines_names_and_scores(page, mixed):
    page.segment(mixed, "yolo-seg", SHAPES)
    scores = sorted((row["score"] for row in answers("yolo-seg", "wide")), reverse=True)
    assert page.text("#legend span:last-child").split() == [f"{score:.2f}" for score in scores]
    found = mixed.result(SHAPES.read_bytes(), "yolo-seg")["instances"][::-1]
    assert page.text("#names span").split("\n") == [f"{i['name']} {i['score']:.2f}" for i in found]
    paths = [path.get_attribute("d") for path in page.all("#outlines path")[::2]]
    assert [path_edges(path) for path in paths] == [pixel_edges(mask_of(item)) for item in found]
    page.choose("#output", "Instances (PNG)")
    ids = np.array(Image.open(page.downloads / page.download("#download")[0]))
    assert ((ids > 0) == page.canvas("#mask").any(axis=2)).all()


def test_score_shows_its_default_and_stays_with_its_model(page, mixed):
    page.segment(mixed, "yolo-seg", SHAPES)
    assert page.find("[name=min_score]").get_attribute("placeholder") == "0.25"
    page.set_option("min_score", "1")
    page.sees("#found", "Instances: 0")
    page.choose("#model", "hf-sam")
    wait_for(lambda: "×" in page.text("#status") and not page.text("#found"))
    page.gesture("#mask", (0.5, 0.5), "down", "up")
    page.sees("#found", "Instances: 1")
    assert not page.value("[name=min_score]")


def test_clicks_taps_and_drags_become_prompts(page, mixed):
    page.segment(mixed, "sam-boxes", PHOTO)
    assert not page.find("#download").is_enabled() and not page.find("#copy").is_enabled()
    assert not page.text("#legend, #curl").strip()
    page.gesture("#mask", (544 / 640, 320 / 427), "down", "up", "down", "up")
    page.sees("#legend", "0.8")
    assert prompts(page) == {"points": pytest.approx([544, 320], abs=2)}
    assert page.canvas("#mask")[320, 544].any() and not page.canvas("#mask")[64, 404].any()
    page.click("#negative")
    press(page, (404, 64), kind="touch")
    assert not page.find("#negative").is_selected()
    page.click("#box")
    press(page, (420, 213), (620, 413), kind="touch")
    assert prompts(page)["negative_points"] == pytest.approx([404, 64], abs=2)
    assert prompts(page)["boxes"] == pytest.approx([420, 213, 201, 201], abs=2)
    page.sees("#status", "×")

    # Points go with one box at most, so the second is refused, and must not spoil the next click.
    press(page, (10, 10), (100, 100))
    page.sees("#error", "at most one box")
    assert len(prompts(page)["boxes"]) == 4 and page.text("#found") == "Instances: 1"
    stage = page.boxes("#mask")
    page.gesture("#undo", (0.5, 0.5), "down", "up", "down", "up")
    assert set(prompts(page)) == {"points"} and len(page.all("#marks i")) == 1
    page.click("#undo")
    page.sees("#status", "×")
    assert not page.text("#result, #names, #error").strip() and not page.canvas("#mask").any()
    assert page.boxes("#mask") == stage


def test_decoder_without_boxes_is_offered_none(page, mixed):
    page.segment(mixed, "sam-boxes", PHOTO)
    press(page, (420, 213), (620, 413))
    page.sees("#found", "Instances: 1")
    page.choose("#model", "hf-sam")
    wait_for(lambda: "×" in page.text("#status") and not page.text("#found"))
    assert "box" not in page.text("#prompts").lower()
    press(page, (420, 213), (620, 413))
    assert not page.all("#marks i")
    press(page, (544, 320))
    page.sees("#found", "Instances: 1")
    assert set(prompts(page)) == {"points"} and not page.text("#error")


def test_keyboard_gives_every_prompt_and_clear_can_be_undone(page, mixed):
    page.segment(mixed, "sam-boxes", PHOTO)
    mask = page.find("#mask")
    mask.send_keys(ENTER + RIGHT * 2 + SHIFT + ENTER)
    page.find("#box").send_keys(" ")
    mask.send_keys(ENTER + RIGHT + DOWN + ENTER)
    every = {"points": [320, 213], "negative_points": [346, 213], "boxes": [320, 213, 14, 14]}
    assert prompts(page) == every
    page.click("#clear")
    assert not prompts(page) and not page.all("#marks i")
    mask.send_keys(CONTROL + "z")
    assert prompts(page) == every


def test_everything_lists_what_the_grid_gives_until_the_next_click(page, mixed):
    page.segment(mixed, "sam-cones", PHOTO)
    page.click("#everything")
    count = len(mixed.result(PHOTO.read_bytes(), "sam-cones", **prompts(page))["instances"])
    page.sees("#found", f"Instances: {count}")
    assert count > 1 and len(page.all("#outlines path")) == 2 * count
    press(page, (300, 200))
    wait_for(lambda: page.text("#found") == "Instances: 1")
    assert set(prompts(page)) == {"points"}


@pytest.mark.parametrize("browser", ["chromium"], indirect=True, scope="module")
def test_swipe_over_the_photo_scrolls_a_phone(page, mixed):
    """Only Chromium's driver makes touches that can scroll."""
    page.resize(360, 640)
    page.segment(mixed, "sam-boxes", PHOTO)
    page.run("scrollTo(0, 0)")
    page.gesture("#mask", (0.5, 0.9), "down", (0.5, 0.6), (0.5, 0.1), "up", kind="touch")
    wait_for(lambda: page.run("return scrollY") > 20, 30)
    assert not page.all("#marks i")
