"""What a SAM export means: its layout, its normalisation and the frame of its prompts."""

import json

import pytest

import segserve
from parts import sam
from parts.instances import iou
from segserve.errors import AmbiguousModel, BadOption, ModelError

PHOTO, RED = sam.two_discs()
CLICK, BOX = {"points": [[300, 200]]}, {"boxes": [[290, 190, 60, 60]]}
NORMALISED_RED = (200 / 255 - sam.MEAN[0]) / sam.STD[0]


def found(model, **prompt):
    (instance,) = model.segment(PHOTO, **(prompt or CLICK)).instances
    return instance


def configure(folder, **keys):
    sides = {"size": {"longest_edge": sam.SIDE}, "pad_size": sam.SIDE}
    config = {"image_processor_type": "SamImageProcessor"} | sides | keys
    (folder / "preprocessor_config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("layout", sam.SAM_2_MAPS)
def test_sam_2_gets_its_prompt_and_one_padding_token(tmp_path, layout):
    sam.sam_2(tmp_path, layout)
    model = segserve.load(tmp_path)
    for prompt, tokens in ((CLICK, 2), (BOX, 3), (CLICK | BOX, 4)):
        instance = found(model, **prompt)
        assert instance["score"] == pytest.approx(tokens / 10)
        assert iou(instance["mask"], RED) > 0.75


@pytest.mark.parametrize("readable", [True, False])
@pytest.mark.parametrize("frame", [sam.SIDE, 256, 1024])
def test_click_lands_in_the_decoders_frame_whatever_the_config_says(tmp_path, frame, readable):
    sam.encoder(tmp_path)
    sam.colour_decoder(tmp_path, frame, readable)
    configure(tmp_path)
    assert iou(found(segserve.load(tmp_path))["mask"], RED) > 0.75


def test_frame_that_nothing_shows_must_be_stated(tmp_path):
    sam.encoder(tmp_path, divisor=255, normalizes=True)
    sam.brightness_decoder(tmp_path)
    with pytest.raises(AmbiguousModel, match=r"frame of the prompts.*preset: sam"):
        found(segserve.load(tmp_path))


@pytest.mark.parametrize("divisor", [None, 255])
def test_first_sam_that_does_not_normalise_needs_a_preset(tmp_path, divisor):
    sam.encoder(tmp_path, divisor=divisor)
    sam.colour_decoder(tmp_path)
    model = segserve.load(tmp_path)
    with pytest.raises(AmbiguousModel, match="preset: sam or preset: medsam"):
        found(model)


@pytest.mark.parametrize("divisor", [None, 255])
def test_encoder_that_normalises_needs_no_config(tmp_path, divisor):
    sam.encoder(tmp_path, divisor=divisor, normalizes=True)
    sam.colour_decoder(tmp_path)
    assert iou(found(segserve.load(tmp_path))["mask"], RED) > 0.75


@pytest.mark.parametrize(
    ("inside", "stated", "expected"),
    [
        ({}, "sam", NORMALISED_RED),
        ({"normalizes": True}, "sam", NORMALISED_RED),
        ({"divisor": 255, "normalizes": True}, "sam", NORMALISED_RED),
        ({"divisor": 255, "normalizes": True}, {}, NORMALISED_RED),
        ({"normalizes": True}, {"do_normalize": False}, NORMALISED_RED),
        ({}, {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}, (200 / 255 - 0.5) / 0.25),
        ({}, "medsam", 1),
        ({"divisor": 255}, "medsam", 1),
    ],
)
def test_pixels_are_normalised_once(tmp_path, inside, stated, expected):
    sam.encoder(tmp_path, **inside)
    sam.brightness_decoder(tmp_path)
    if isinstance(stated, str):
        (tmp_path / "serve.yaml").write_text(f"preset: {stated}")
    else:
        configure(tmp_path, **stated)
    instance = found(segserve.load(tmp_path))
    assert instance["score"] == pytest.approx(expected, abs=0.05)
    assert iou(instance["mask"], RED) > 0.75


def test_decoder_for_one_number_of_points_says_so(tmp_path):
    sam.encoder(tmp_path)
    sam.brightness_decoder(tmp_path, points=2)
    configure(tmp_path)
    model = segserve.load(tmp_path)
    assert found(model, **CLICK)["pixels"] == found(model, **BOX)["pixels"] > 0
    with pytest.raises(BadOption, match="exactly 2 points"):
        found(model, **CLICK, **BOX)


def test_output_named_masks_is_served_unless_it_is_cropped(tmp_path):
    sam.encoder(tmp_path)
    configure(tmp_path)
    sam.colour_decoder(tmp_path, output="masks")
    assert iou(found(segserve.load(tmp_path))["mask"], RED) > 0.75
    sam.colour_decoder(tmp_path, output="masks", rows=20)
    with pytest.raises(ModelError, match="cropped for a photo"):
        segserve.load(tmp_path)
