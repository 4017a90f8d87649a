"""segserve eval on data sets as they are downloaded. Each image is painted so that its right score is 1."""

import csv
import json
import re
import shlex
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image
from sklearn import metrics

from parts.graphs import Net
from parts.pictures import encode
from segserve.cli import evaluate, make_parser
from segserve.cli.arguments import settings_from
from segserve.cli.batch import Batch
from segserve.errors import SegserveError

# Pascal VOC's published palette. A model's default colours start from its second entry.
VOC = np.array([(0, 0, 0), (128, 0, 0), (0, 128, 0), (128, 128, 0)], np.uint8)
# The trainId column of Cityscapes' table of labels, in the order of its id column.
TRAIN_IDS = [255] * 7 + [0, 1, 255, 255, 2, 3, 4, 255, 255, 255, 5, 255, 6, 7, 8, 9, 10, 11, 12]
TRAIN_IDS += [13, 14, 15, 255, 255, 16, 17, 18]


def stripes(*values, dtype=np.uint8):
    """A stripe of 4x8 pixels for each number or colour."""
    return np.array([values], dtype).repeat(8, axis=0).repeat(4, axis=1)


def paletted(numbers, colors):
    image = Image.fromarray(numbers)
    image.putpalette(np.asarray(colors, np.uint8).tobytes())
    return image


def put(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray | Image.Image):
        content = encode(content, Image.registered_extensions()[Path(name).suffix])
    Path(name).write_bytes(content)


def photo(name, *classes):
    put(name, stripes(*[(7 * c, 0, 0) for c in classes]) if name[-3:] != "jpg" else stripes(0, 0))


def model(count, **serve):
    """It gives class c to the pixels whose red is 7c."""
    centres = 7 * np.arange(count) / 127.5 - 1
    weights = np.outer(200 * centres, [1, 0, 0])
    Net().mix(weights, -100 * centres**2).save(Path("model"), **serve)


@pytest.fixture(autouse=True)
def work(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line):
    arguments = make_parser().parse_args(["eval", *shlex.split(line), "--model=./model", "--json"])
    evaluate.run(arguments, settings_from(arguments))


@pytest.fixture
def score(capsys):
    def report(line="images masks"):
        run(line)
        return json.loads(capsys.readouterr().out)

    return report


@pytest.fixture
def refusal(monkeypatch):
    def message(line="images masks"):
        with monkeypatch.context() as patch, pytest.raises(SegserveError) as raised:
            patch.setattr(Batch, "each", lambda *_: pytest.fail("the network ran first"))
            run(line)
        return str(raised.value)

    return message


def advised(message):
    """Each flag that a message offers, as it would be pasted."""
    flags = r"--reduce-zero-label|--(?:label-map|mask-suffix)[ =](?:'.*?'|\S+)"
    return [flag.rstrip(".,") for flag in re.findall(flags, message)]


def pixels(report):
    """The true stripes of each class, once every pixel is shown to be right."""
    assert report["accuracy"] == 1
    return [c["pixels"] // 32 for c in report["classes"]]


SOFT = [0, 0, 3, 9, 40, 90, 140, 200, 251, 255]
CONVENTIONS = {  # The model's classes, the masks, the classes in the photos, and the true stripes.
    "0 and 255": (2, [(0, 255, 255)], [(0, 1, 1)], [1, 2]),
    "0 and 1 mixed with 0 and 255": (2, [(0, 1), (0, 255)], [(0, 1), (0, 1)], [2, 2]),
    "0 and a grey": (2, [(0, 38)], [(0, 1)], [1, 1]),
    "soft edges": (2, [SOFT], [[int(v > 127) for v in SOFT]], [6, 4]),
    "two instances": (2, [(0, 1, 2), (0, 1)], [(0, 1, 1), (0, 1)], [2, 3]),
    "instances and void": (2, [(0, 1, 2, 3, 255)], [(0, 1, 1, 1, 0)], [1, 3]),
    "300 instances": (2, [range(301)], [[0] + [1] * 300], [1, 300]),
    "from 1, with 0 unlabelled": (3, [(0, 1, 2, 3, 255)], [(2, 0, 1, 2, 0)], [1, 1, 1]),
    "from 1, with two classes": (2, [(1, 2, 2)], [(0, 1, 1)], [1, 2]),
    "void as 250": (3, [(0, 1, 2, 250)], [(0, 1, 2, 0)], [1, 1, 1]),
    "void as -1": (3, [(0, 1, 2, -1)], [(0, 1, 2, 0)], [1, 1, 1]),
    "Pascal VOC's colours": (3, [VOC[:3]], [(0, 1, 2)], [1, 1, 1]),
    "the model's colours and void": (3, [VOC[[1, 2, 3, 0]]], [(0, 1, 2, 0)], [1, 1, 1]),
}


@pytest.mark.parametrize("name", CONVENTIONS)
def test_following_the_refusals_advice_gives_the_right_score(name, score, refusal):
    count, masks, photos, expected = CONVENTIONS[name]
    model(count)
    for index, (values, classes) in enumerate(zip(masks, photos, strict=True)):
        photo(f"images/{index}.png", *classes)
        is_wide = np.min(values) < 0 or np.max(values) > 255
        put(f"masks/{index}.tif", stripes(*values, dtype=np.int32 if is_wide else np.uint8))
    assert pixels(score("images masks " + advised(refusal())[0])) == expected


@pytest.mark.parametrize("values", [(0, 127, 255), (10, 20, 30), [(9, 9, 0), (0, 9, 9), (0, 0, 0)]])
def test_values_that_only_the_user_can_name_get_no_guess(values, score, refusal):
    model(3, labels=["sky", "road", "car"])
    photo("images/a.png", 2, 0, 1)
    put("masks/a.png", stripes(*values))
    (flag,) = advised(refusal())
    assert 'unknown class "CLASS"' in refusal(f"images masks {flag}")
    names = ("road", "0", "car") if "#" in flag else ("car", "0", "road")
    filled = flag.replace("CLASS", "{}").format(*names)
    assert pixels(score(f"images masks {filled}")) == [1, 1, 1]


def test_a_partial_map_is_asked_about_every_other_value(score, refusal):
    model(2)
    photo("images/a.png", 0, 0, 1, 0, 1)
    put("masks/a.png", stripes(0, 1, 15, 20, 255))
    assert "0=CLASS,1=CLASS,20=CLASS,255=CLASS" in refusal("images masks --label-map 15=1")
    assert pixels(score("images masks --label-map 15=1 --label-map 1-254=0")) == [3, 1]


def test_taking_the_wrong_one_of_two_fixes_is_noticed(score, refusal, caplog):
    model(3)
    photo("images/a.png", 0, 1, 1, 2, 2, 0)
    put("masks/a.png", stripes(0, 1, 1, 2, 2, 3))  # As in CamVid, the last id is void.
    wrong, right, _ = advised(refusal())
    assert pixels(score(f"images masks {right}")) == [1, 2, 2] and not caplog.text
    with pytest.raises(SegserveError, match="number the classes in another way"):
        score(f"images masks {wrong}")


def test_labels_from_1_that_lack_the_last_class_are_refused_with_flags_for_each_reading(score):
    model(3)
    photo("images/a.png", 0, 1)
    put("masks/a.png", stripes(1, 2))
    with pytest.raises(SegserveError) as raised:
        score()
    scores = [score(f"images masks {flag}")["accuracy"] for flag in advised(str(raised.value))]
    assert scores == [1, 1, 0]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--label-map 1-255=1", [1, 3]),
        ("--label-map 1-255=1 --ignore-index 255", [1, 2]),
        ("--label-map 1-255=1,2=255", [1, 2]),
        ("--label-map 1-255=1 --ignore-index 0", [0, 3]),
    ],
)
def test_flags_speak_of_the_values_in_the_files(flags, expected, score):
    model(2)
    photo("images/a.png", 0, 1, 1, 1)
    put("masks/a.png", stripes(0, 1, 2, 255))
    assert pixels(score(f"images masks {flags}")) == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("255", "is not VALUE=CLASS"),
        ("9-1=1", "lower number first"),
        ("2=2", "no class 2"),
        ("2=persn", 'did you mean "person"'),
        ("1-5=0,3-9=1", "two classes"),
        ("#ffffff=1,0=0", "no numbers"),
    ],
)
def test_a_bad_label_map_is_explained(text, words, refusal):
    model(2, labels=["background", "person"])
    assert words in refusal(f"images masks --label-map '{text}'")


@pytest.mark.parametrize(
    "masks",
    [
        [stripes(*VOC[[1, 2]]), stripes(*VOC[[3, 3]])],
        [Image.fromarray(stripes(*VOC[ids])).convert("RGBA") for ids in ([1, 2], [3, 3])],
        [paletted(stripes(1, 0), VOC[[2, 1]]), paletted(stripes(0, 0), VOC[[3]])],
        [paletted(stripes(0, 1), VOC), paletted(stripes(2, 2), VOC)],
    ],
    ids=["RGB", "RGBA", "optimised palettes", "Pascal VOC's palette"],
)
def test_masks_in_the_models_colours_need_no_flag(masks, score):
    model(3)
    for name, classes, mask in zip("ab", [(0, 1), (2, 2)], masks, strict=True):
        photo(f"images/{name}.png", *classes)
        put(f"masks/{name}.png", mask)
    assert pixels(score()) == [1, 1, 2]


def test_an_all_black_colour_mask_is_the_black_class_and_not_class_0(score):
    model(2, colors=[[255, 0, 0], [0, 0, 0]])
    photo("images/a.png", 0, 1)
    photo("images/b.png", 1, 1)
    put("masks/a.png", stripes((255, 0, 0), (0, 0, 0)))
    put("masks/b.png", stripes((0, 0, 0), (0, 0, 0)))
    assert pixels(score()) == [1, 3]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (encode(stripes((0, 0, 0, 0), (0, 0, 0, 255))), "alpha"),
        (
            cv2.imencode(".png", stripes((0, 0, 0), (1, 1, 1), dtype=np.uint16))[1].tobytes(),
            "16-bit",
        ),
        (encode(stripes(0, 0.5, dtype=np.float32), "TIFF"), "floats"),
        (encode(stripes(0, 1))[:50], "cannot be read"),
        (encode(stripes(0, 1, 1)), "12x8"),
        (encode(stripes(0, 1).T.copy().repeat(2, axis=0)), "8x16"),
    ],
    ids=["alpha", "16-bit colour", "floats", "cut", "wider", "taller"],
)
def test_a_bad_last_mask_is_refused_before_the_network_runs(content, words, refusal):
    model(2)
    for name, mask in (("a", stripes(0, 1)), ("z", content)):
        photo(f"images/{name}.png", 0, 1)
        put(f"masks/{name}.png", mask)
    assert words in (message := refusal()) and "masks/z.png" in message


def test_a_turned_photo_is_scored_upright(score):
    model(2)
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6
    put("images/a.png", encode(np.rot90(stripes((0, 0, 0), (7, 0, 0), (7, 0, 0))), exif=exif))
    put("masks/a.png", Image.fromarray(stripes(0, 1, 1).astype(bool)))
    assert pixels(score()) == [1, 2]


def cityscapes(classes, *kinds):
    photo("leftImg8bit/val/ulm/ulm_0_1_leftImg8bit.png", *classes)
    files = {"labelIds": range(34), "labelTrainIds": TRAIN_IDS, "color": [(9, 0, 9)] * 34}
    for kind in ("color", *kinds):
        put(f"gtFine/val/ulm/ulm_0_1_gtFine_{kind}.png", stripes(*files[kind]))
    return "leftImg8bit/val gtFine/val"


@pytest.mark.parametrize("kinds", [["labelIds"], ["labelIds", "labelTrainIds"]])
def test_cityscapes_needs_no_flag(kinds, score):
    model(19)
    assert pixels(score(cityscapes([i % 255 for i in TRAIN_IDS], *kinds))) == [1] * 19


def test_a_model_of_all_cityscapes_labels_is_scored_on_them(score):
    model(34)
    assert pixels(score(cityscapes(range(34), "labelIds", "labelTrainIds"))) == [1] * 34


def test_cityscapes_with_other_classes_asks_for_a_map_and_its_numbering(score, refusal):
    model(2)
    folders = cityscapes([int(i == 26) for i in range(34)], "labelIds")
    assert "--label-map 0-33=ignore" in refusal(folders)
    cityscapes([int(i == 26) for i in range(34)], "labelTrainIds")
    line = f"{folders} --label-map 0-33=0,26=1"
    assert "--mask-suffix _gtFine_labelIds" in refusal(line)
    assert pixels(score(f"{line} --mask-suffix _gtFine_labelIds")) == [33, 1]


@pytest.mark.parametrize(
    ("image", "mask", "folders"),
    [
        ("images/{}.png", "masks/{}_mask.png", "images masks"),
        ("images/{}.png", "masks/{}-gt.gif", "images masks"),
        ("images/{}_training.tif", "masks/{}_manual1.png", "images masks"),
        ("set/{}.png", "set/{}_mask.png", "set set"),
        ("set/{}_sat.jpg", "set/{}_mask.png", "set set"),
        ("set/{}.jpg", "set/{}.png", "set set"),
        ("set/{}.png", "set/masks/{}_mask.png", "set set/masks"),
    ],
)
def test_the_refusal_finds_the_suffix(image, mask, folders, score, refusal):
    model(2)
    for name, classes in (("1", (0, 0)), ("10", (0, 0) if "jpg" in image else (0, 1))):
        photo(image.format(name), *classes)
        put(
            mask.format(name),
            paletted(stripes(*classes), VOC) if "gif" in mask else stripes(*classes),
        )
    (flag,) = advised(refusal(folders))
    assert sum(pixels(score(f"{folders} {flag}"))) == 4


def test_another_images_mask_is_never_offered(refusal):
    model(2)
    photo("images/1.png", 0, 1)
    put("masks/10.png", stripes(0, 1))
    assert "it would be masks/1.png" in refusal()


@pytest.mark.parametrize(
    "text",
    [
        b"my images/a b.png my masks/a b.png\n\n",
        b"\xef\xbb\xbfmy images\\a b.png\tmy masks\\a b.png\r\n",
        "my images/a b.png|my masks/a b.png".encode("utf-16"),
        b"voc\n",
    ],
)
def test_a_list_picks_its_pairs_from_shared_folders(text, score):
    model(2)
    for name in ("a b", "training"):
        photo(f"root/my images/{name}.png", 0, 1)
        put(f"root/my masks/{name}.png", stripes(0, 1))
    put("root/JPEGImages/voc.jpg", Path("root/my images/a b.png").read_bytes())
    put("root/SegmentationClass/voc.png", stripes(0, 1))
    put("root/val.txt", text)
    assert pixels(score("root root/val.txt")) == pixels(score("root val.txt")) == [1, 1]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (b"a.png m.png\na.png lost.png", "line 2: there is no file lost.png"),
        (b"a.png", "names an image and then its mask"),
        (b"a.png m.png\na.png n.png", "already has the mask"),
        (b"a.png a.png", "its own mask"),
        (b"\n", "is empty"),
        (encode(stripes(0, 1)), "nor a text file"),
    ],
    ids=["missing", "one name", "two masks", "itself", "empty", "binary"],
)
def test_a_bad_list_is_explained(text, words, refusal):
    model(2)
    for name in "amn":
        put(f"{name}.png", stripes(0, 1))
    put("val.txt", text)
    assert words in refusal(". val.txt")


def test_each_images_scores_agree_with_scikit_learn(score, refusal):
    model(4)
    rng, sets = np.random.default_rng(0), {}
    for name in ("=z.png", "a, b.png"):
        found, true = sets[name] = rng.integers(0, 3, (2, 30))
        photo(name, *found)
        put(f"masks/{name}", stripes(*true))
    photo("void.png", 0)
    put("masks/void.png", stripes(255))
    put("val.txt", "\n".join(f"{name} masks/{name}" for name in [*sets, "void.png"]).encode())
    assert "would overwrite" in refusal(". val.txt --per-image val.txt")
    score(". val.txt --per-image out/scores.csv")
    *rows, void = csv.DictReader(Path("out/scores.csv").read_text().splitlines())
    assert [row["image"] for row in rows] == ["./=z.png", "a, b.png"]
    assert (void["pixels"], void["miou"]) == ("0", "")
    for row, (found, true) in zip(rows, sets.values(), strict=True):
        iou = metrics.jaccard_score(true, found, average=None)
        assert [float(row[f"iou_{i}"]) for i in range(3)] == pytest.approx(iou.tolist())
        assert (float(row["miou"]), row["iou_3"]) == (pytest.approx(iou.mean()), "")
        assert float(row["accuracy"]) == pytest.approx(metrics.accuracy_score(true, found))
        assert float(row["dice"]) == pytest.approx(metrics.f1_score(true, found, average="macro"))


def test_whole_numbers_stored_as_floats_are_ids(score):
    model(3)
    photo("images/a.png", 0, 1, 2, 2)
    put("masks/a.tif", stripes(0, 1, 2, 2, dtype=np.float32))
    assert pixels(score()) == [1, 1, 2]


def test_negative_labels_can_be_mapped_by_flags_as_pasted(score):
    model(2)
    photo("images/a.png", 0, 1, 1)
    put("masks/a.tif", stripes(0, 1, -100, dtype=np.int32))
    assert pixels(score("images masks --label-map -100=ignore,0=0,1=1")) == [1, 1]


def test_per_image_replaces_only_its_own_table(score, refusal):
    model(2)
    photo("images/a.png", 0, 1)
    put("masks/a.png", stripes(0, 1))
    for name, text in {"classes.csv": "name,r,g,b\n", "val.csv": "image,mask\n"}.items():
        Path(name).write_text(text)
        assert "would overwrite" in refusal(f"images masks --per-image {name}")
        assert Path(name).read_text() == text
    Path("link.csv").symlink_to("masks/a.png")
    assert "would overwrite" in refusal("images masks --per-image link.csv")
    for _ in range(2):
        assert score("images masks --per-image scores.csv")["miou"] == 1


def test_list_as_a_spreadsheet_or_windows_saves_it(score, refusal):
    model(2)
    photo("forêt 1.png", 0, 1)
    put("mask.png", stripes(0, 1))
    put("val.txt", 'image;mask;\r\n"forêt 1.png";"mask.png";\r\n;;\r\n'.encode("utf-8-sig"))
    assert score(". val.txt")["miou"] == 1
    put("val.txt", "forêt 1.png mask.png".encode("cp1252"))
    assert "UTF-8" in refusal(". val.txt")
