"""segserve eval on COCO files as tools and scripts write them."""

import json
import tracemalloc

import numpy as np
import pytest
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from parts.instances import FIXTURES, copied
from segserve.cli import evaluate, make_parser
from segserve.cli.arguments import settings_from
from segserve.cli.batch import Batch
from segserve.errors import SetupError
from segserve.imaging.classes import make_classes
from segserve.tools.dataset.coco_set import CocoSet
from segserve.tools.mask_ap import MaskAp

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
YOLO, RCNN = "yolo-seg", "torchvision-maskrcnn"
NAMES = ("circle", "square", "triangle")
AP = {YOLO: 0.753, RCNN: 0.7687}  # pycocotools gave these for the frameworks' own answers.


def truth(fixture=YOLO):
    return json.loads((FIXTURES / fixture / "truth.json").read_text())


@pytest.fixture
def score(tmp_path, capsys):
    def report(content, fixture=YOLO, model=None):
        (tmp_path / "set.json").write_text(json.dumps(content))
        folder = FIXTURES / fixture
        line = ["eval", folder / "photos", tmp_path / "set.json", "--model", model or folder]
        line += ["--json", "--no-optimize", "--min-score", 0.25 if fixture == YOLO else 0]
        arguments = make_parser().parse_args(list(map(str, line)))
        evaluate.run(arguments, settings_from(arguments))
        return json.loads(capsys.readouterr().out)

    return report


@pytest.fixture
def read(tmp_path):
    def checked(content, names=NAMES, by_id=False):
        (tmp_path / "set.json").write_text(json.dumps(content))
        classes = make_classes(len(names), names, ())[by_id:]
        return CocoSet.read(tmp_path / "set.json", FIXTURES / YOLO / "photos", classes, by_id)

    return checked


def with_categories(used, unused=None):
    """A set with one object of each used category. Both map ids to names."""
    content = truth()
    content["categories"] = [{"id": i, "name": n} for i, n in ((unused or {}) | used).items()]
    content["annotations"] = [content["annotations"][0] | {"category_id": i} for i in used]
    return content


def test_untidy_set_scores_as_the_clean_one(score):
    content = truth()
    for image in content["images"]:
        image |= {"id": f"img-{image['id']}", "width": str(image["width"])}
        image["height"] = float(image["height"])
    for item in content["annotations"]:
        item |= {"image_id": f"img-{item['image_id']}", "category_id": str(item["category_id"])}
        item |= {"iscrowd": "0", "area": None, "id": 0}
    for category in content["categories"]:
        category["name"] = f" {category['name'].upper()} "
    content["categories"].reverse()
    assert score(content)["ap"] == pytest.approx(AP[YOLO], abs=2e-3)


def test_mask_rcnn_with_no_names_is_scored_by_id(score):
    content = truth(RCNN)
    whole = score(content, RCNN)
    assert whole["ap"] == pytest.approx(AP[RCNN], abs=2e-3)
    content["annotations"] = [a for a in content["annotations"] if a["category_id"] != 3]
    content["categories"][2] = {"id": 0, "name": "shapes"}
    assert score(content, RCNN)["classes"] == whole["classes"][:2]


def test_mask_rcnn_with_other_names_is_refused_before_a_photo_runs(score, tmp_path, monkeypatch):
    monkeypatch.setattr(Batch, "each", lambda *_: pytest.fail("the network ran first"))
    with pytest.raises(SetupError, match="none of the model's classes"):
        score(truth(RCNN), RCNN, copied(RCNN, tmp_path / "m", "labels: [a, b, c]"))


@pytest.mark.parametrize(
    ("names", "used", "unused", "matched"),
    [
        (("traffic light", "Car"), {5: "CAR", 9: "Traffic_Light"}, {}, {0: 9, 1: 5}),
        (("car",), {1: "Car"}, {0: "car"}, {0: 1}),
        (("a", "A"), {1: "A", 2: "a"}, {}, {0: 2, 1: 1}),
        (("a", "b"), {1: "b"}, {2: "other"}, {1: 1}),
    ],
)
def test_categories_are_matched_by_name(read, names, used, unused, matched):
    assert read(with_categories(used, unused), names).categories == matched


@pytest.mark.parametrize(
    ("names", "used", "unused", "by_id", "cause"),
    [
        (("cat", "dog"), {1: "hund", 2: "katze"}, {}, False, "none of the model's"),
        (("cat", "dog"), {1: "cat", 2: "dogs"}, {}, False, "none of the model's"),
        (("crane", "crane"), {1: "crane"}, {}, False, "any of the classes"),
        (("cat", "dog"), {1: "cat", 2: "Cat"}, {}, False, "both named"),
        ("_12", {0: "cat", 1: "dog"}, {}, True, "uses the id"),
        ("_12", {1: "cat", 3: "dog"}, {}, True, "uses the id"),
        ("_123", {1: "cat", 3: "dog"}, {7: "owl"}, True, "gaps"),
    ],
)
def test_categories_in_doubt_are_refused(read, names, used, unused, by_id, cause):
    with pytest.raises(SetupError, match=cause):
        read(with_categories(used, unused), names, by_id)


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("annotations", {"image_id": 999}, "image_id"),
        ("annotations", {"category_id": 999}, "category_id"),
        ("annotations", {"category_id": None}, "category_id"),
        ("annotations", {"iscrowd": "maybe"}, "iscrowd"),
        ("annotations", {"segmentation": []}, "no segmentation"),
        ("annotations", {"segmentation": [1, 1, 9, 1, 9, 9]}, "list of polygons"),
        ("annotations", {"segmentation": [[1, 1, 9, 1, 9, float("nan")]]}, "list of polygons"),
        ("annotations", {"segmentation": [[1, 1, 9, 9]]}, "three points"),
        ("annotations", {"segmentation": [[1, 1, 9, 1, 9, 9, 5]]}, "odd count"),
        ("annotations", {"segmentation": [[1, 1, 9, 1, 9, 1e9]]}, "far outside"),
        ("annotations", {"segmentation": {"size": [2, 2], "counts": [4]}}, "height and width"),
        ("images", {"width": None}, "width"),
        ("images", {"id": 2}, "same id"),
        ("images", {"file_name": "gone.png"}, "missing"),
        ("categories", {"id": 1}, "same id"),
    ],
)
def test_malformed_entry_is_refused_by_its_key(read, part, change, cause):
    content = truth()
    content[part][0] |= change
    with pytest.raises(SetupError, match=cause):
        read(content)


def test_run_lengths_must_fill_their_image(read):
    content = with_categories({1: "circle"})
    (item,) = content["annotations"]
    image = next(i for i in content["images"] if i["id"] == item["image_id"])
    noise = np.random.default_rng(0).random((image["height"], image["width"])) > 0.999
    runs = coco_mask.encode(np.asfortranarray(noise, np.uint8))
    text = runs["counts"].decode()
    item["segmentation"] = runs | {"counts": text}
    assert read(content).categories == {0: 1}
    for counts in (text[:-5], text + "é", f"b'{text}'", [5, 5], []):
        item["segmentation"] = runs | {"counts": counts}
        with pytest.raises(SetupError, match="do not add up"):
            read(content)


def test_set_for_other_pixels_is_refused(read):
    content = with_categories({1: "circle"})
    content["annotations"][0]["segmentation"] = [[0.1, 0.1, 0.9, 0.1, 0.5, 0.9]]
    with pytest.raises(SetupError, match="in pixels"):
        read(content)
    content["annotations"][0]["segmentation"] = [[1, 1, 9, 1, 9, 9]]
    content["images"][0]["width"] += 1
    with pytest.raises(SetupError, match="upright"):
        read(content)


def guesses(content, image, rng):
    """The image's true masks, moved a little, many times over and with scores that tie."""
    found = []
    for item in content["annotations"] * 6:
        if item["image_id"] == image.id:
            mask = np.roll(coco_mask.decode(item["segmentation"]), rng.integers(12), axis=0)
            rle = coco_mask.encode(np.asfortranarray(mask))
            class_id = int(rng.choice([item["category_id"], 0]))
            found.append({"class_id": class_id, "score": rng.integers(4) / 4, "rle": rle})
    return found


def test_images_matched_one_by_one_score_as_the_whole_set_does_in_pycocotools(read):
    content, rng = truth(), np.random.default_rng(0)
    content["annotations"][0]["iscrowd"] = 1
    checked = read(content)
    mask_ap, results = MaskAp(checked), []
    for path, image in reversed(checked.images.items()):
        found = guesses(content, image, rng) if image.id != 2 else []
        mask_ap.add(path, found)
        results += [
            {
                "image_id": image.id,
                "category_id": i["class_id"],
                "segmentation": i["rle"],
                "score": i["score"],
            }
            for i in found
        ]
    whole = COCO()
    whole.dataset = content
    whole.createIndex()
    scoring = COCOeval(whole, whole.loadRes(results), "segm")
    scoring.evaluate()
    scoring.accumulate()
    scoring.summarize()
    scores = mask_ap.scores(make_classes(3, NAMES, ()))
    assert [scores[key] for key in ("ap", "ap50", "ap75")] == pytest.approx(
        scoring.stats[:3], 1e-12
    )


def test_no_mask_is_kept_and_what_is_kept_is_counted(read):
    checked, rng = read(truth()), np.random.default_rng(0)
    mask_ap = MaskAp(checked)
    path, image = next(iter(checked.images.items()))
    speckled = np.asfortranarray(rng.integers(0, 2, image.size.shape, np.uint8))
    tracemalloc.start()
    for _ in range(10):
        mask_ap.add(path, [{"class_id": 0, "score": 0.5, "rle": coco_mask.encode(speckled)}])
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < len(coco_mask.encode(speckled)["counts"])
    assert mask_ap.memory > MaskAp(checked).memory


def test_sets_that_would_score_wrongly_are_refused(read):
    images, annotations = truth()["images"], truth()["annotations"]
    again = images[0] | {"id": 9, "file_name": "../photos/wide.png"}
    changes = {
        "repeats an earlier one": {"annotations": annotations * 2},
        "iscrowd": {"annotations": [item | {"iscrowd": 1} for item in annotations]},
        "is absolute": {"images": [i | {"file_name": f"/upload/{i['file_name']}"} for i in images]},
        "an image twice": {"images": [*images, again]},
    }
    for cause, change in changes.items():
        with pytest.raises(SetupError, match=cause):
            read(truth() | change)
