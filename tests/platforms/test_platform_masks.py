"""The frameworks' own masks, with this platform's builds of onnxruntime, OpenCV and NumPy."""

import json
import zlib

import numpy as np
import pytest
from PIL import Image

import segserve
from parts import GOLDEN, ROOT
from parts.instances import FIXTURES, answers, assert_same_instances, copied
from parts.pictures import agreement
from segserve.geometry import Size
from segserve.imaging.preprocess.geometry_ops import Stretch

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore::DeprecationWarning")]
PHOTOS = ("astronaut", "chelsea")
EXPORTERS = ROOT / "tests/exporters"
# What cv2.resize itself gave on x86 Linux, by the size and the number of channels.
X86_CHECKSUMS = {
    (40, 30): {1: 3760872354, 3: 3320416343, 4: 176012719},
    (53, 41): {1: 4249424302, 3: 3092042175, 4: 1260392903},
    (160, 120): {1: 2938843923, 3: 2658265803, 4: 86628363},
}


def agreement_with(expected, model, photo, **options):
    mask = model.segment(GOLDEN / f"images/{photo}.png", **options).mask
    return agreement(mask, np.array(Image.open(expected)))


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.name for path in (GOLDEN / "models").iterdir()))
def test_mask_is_paddlesegs(name):
    model = segserve.load(GOLDEN / "models" / name, threads=1)
    for photo in PHOTOS:
        expected = GOLDEN / f"expected/{name}/{photo}.predict.png"
        assert agreement_with(expected, model, photo) >= 0.9998


def test_one_pass_windows_and_flips_are_paddlesegs():
    model = segserve.load(GOLDEN / "models/logits_dynamic", threads=1)
    expected = GOLDEN / "expected/logits_dynamic/chelsea.predict.png"
    assert agreement_with(expected, model, "chelsea") >= 0.9998
    modes = {"slide": {"tile": "256x160", "stride": "170x100"}, "flip": {"flip": "horizontal"}}
    for mode, options in modes.items():
        expected = GOLDEN / f"expected/modes/chelsea.{mode}.png"
        assert agreement_with(expected, model, "chelsea", **options) >= 0.999


@pytest.mark.parametrize("name", ["hf-dpt-keep-ratio", "mmdeploy-keep-ratio", "paddlex2-padded"])
def test_mask_is_its_exporters(name):
    model = segserve.load(EXPORTERS / "models" / name, threads=1)
    for photo in PHOTOS:
        expected = EXPORTERS / f"expected/{name}/{photo}.png"
        assert agreement_with(expected, model, photo) >= 0.9995


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize("size", list(X86_CHECKSUMS))
def test_bytes_are_resized_as_opencv_does_on_x86(size, channels):
    image = (np.arange(60 * 80 * channels) ** 2 % 251).astype(np.uint8).reshape(60, 80, channels)
    resized = Stretch(Size(80, 60), Size(*size), on_bytes=True).apply(image)
    assert zlib.crc32(resized.tobytes()) == X86_CHECKSUMS[size][channels]


def test_instances_are_those_of_ultralytics(tmp_path):
    model = segserve.load(copied("yolo-seg", tmp_path / "yolo"), threads=1)
    model.save(FIXTURES / "yolo-seg/photos/wide.png", tmp_path / "found.json", output="instances")
    ours = json.loads((tmp_path / "found.json").read_bytes())["instances"]
    assert_same_instances(ours, answers("yolo-seg", "wide"))
