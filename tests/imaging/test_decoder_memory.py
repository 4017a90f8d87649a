"""Small files whose headers make a decoder allocate far more than their pixels."""

import io
import struct

import pytest
import tifffile
from PIL import Image

import segserve
from parts.graphs import NORMALIZE, Net, resize
from parts.inside import source_of
from parts.pictures import RED, clouds, encode, flat, noise
from parts.rasters import geotiff
from scheduling.test_memory import SLACK_MB, measure_requests
from segserve.context import RequestContext
from segserve.errors import UnsupportedImage
from segserve.geometry import Window
from segserve.imaging.io import heif_plugin  # noqa: F401  Pillow then writes HEIC.
from segserve.imaging.io.opening import open_source
from segserve.imaging.io.tiff_directories import with_tags
from segserve.scheduling.memory import MemoryBudget
from segserve.scheduling.scheduler import Scheduler
from segserve.system.limits import MB


def segment(marker, body):
    return struct.pack(">HH", marker, len(body) + 2) + body


def jpeg2000(side, block=6, precinct=15, layers=1, in_tile=False):
    """A flat grey codestream of one resolution, in which each packet is empty.

    Sides of blocks and precincts are powers of two. `in_tile` states them in the tile's header.
    """

    def style(block, precinct):
        coding = bytes([0, block - 2, block - 2, 0, 1, 0x11 * precinct])
        return segment(0xFF52, struct.pack(">BBHB", 1, 0, layers, 0) + coding)

    size = struct.pack(">H8IH", 0, side, side, 0, 0, side, side, 0, 0, 1) + bytes([7, 1, 1])
    own, packets = style(block, precinct), bytes(layers * (-(-side >> precinct)) ** 2)
    part = (own if in_tile else b"") + b"\xff\x93" + packets
    main = segment(0xFF51, size) + (style(6, 15) if in_tile else own) + segment(0xFF5C, b"\x40\x40")
    tile = segment(0xFF90, struct.pack(">HIBB", 0, 12 + len(part), 0, 1)) + part
    return b"\xff\x4f" + main + tile + b"\xff\xd9"


def heic(side, **options):
    image = Image.new("RGB", (side, side), "red")
    return encode(image, "HEIF", enc_params={"preset": "ultrafast"}, **options)


def cropped_heic():
    file = heic(2499)  # An odd size is coded larger, with a crop.
    start = file.index(b"clap") + 4
    return file[:start] + struct.pack(">8i", 64, 1, 64, 1, 0, 1, 0, 1) + file[start + 32 :]


def webp_of_many_groups(side=1024, transforms=""):
    """A lossless WebP in which each block of 4 by 4 has its own Huffman codes."""

    def bits(value, count):
        return format(value, f"0{count}b")[::-1]  # The lowest bit comes first.

    only_zero = "1000"
    any_byte = "0" + bits(8, 4) + "000" * 11 + bits(1, 3) + "1" + bits(3, 3) + bits(254, 8)
    greens = "0" + any_byte + 4 * only_zero  # A sub-image then has a byte for each pixel.
    blocks = (side // 4) ** 2
    stream = bits(0x2F, 8) + 2 * bits(side - 1, 14) + "0000"
    if transforms == "predictor":
        stream += "1" + bits(0, 2) + bits(0, 3) + greens + blocks * "00000001"
    if transforms == "palette":  # With two colours, eight pixels are packed into one.
        stream += "1" + bits(3, 2) + bits(1, 8) + greens + 2 * "00000001"
        blocks //= 8
    stream += "001" + bits(0, 3) + "0" + 2 * any_byte + 3 * only_zero
    stream += "".join(f"{group % 256:08b}{group // 256:08b}" for group in range(blocks))
    stream += blocks * 5 * only_zero
    body = int(stream[::-1], 2).to_bytes(len(stream) // 16 * 2 + 8, "little")
    return struct.pack("<4sI8sI", b"RIFF", len(body) + 12, b"WEBPVP8L", len(body)) + body


def webp_tiff(webp, side):
    """A TIFF whose one strip is this WebP."""
    tifffile.imwrite(
        file := io.BytesIO(), flat(RED, side, side), compression="zlib", rowsperstrip=side
    )
    tiff = file.getvalue()
    return with_tags(tiff + webp, None, {259: 50001, 273: len(tiff), 279: len(webp)})


def tall_last_strip():
    """A TIFF of 16 rows, whose one strip is a progressive JPEG of 6000."""
    jpeg = encode(flat(RED, 2000, 6000), "JPEG", progressive=True, subsampling=0)
    file = io.BytesIO()
    tifffile.imwrite(file, flat(RED, 2000, 16), photometric="ycbcr", subsampling=(1, 1))
    tiff = file.getvalue()
    return with_tags(tiff + jpeg, None, {259: 7, 273: len(tiff), 279: len(jpeg)})


@pytest.mark.slow
def test_each_takes_no_more_than_it_reserves(tmp_path):
    tile = {"tiled": True, "blockxsize": 4096, "blockysize": 4096}
    tifffile.imwrite(tiled := io.BytesIO(), flat(RED), compression="zlib", tile=(4096, 4096))
    files = {
        "GDAL's own libraries": geotiff(flat(RED)),
        "code-blocks": jpeg2000(2000, block=2),
        "code-blocks of one tile": jpeg2000(2000, block=2, in_tile=True),
        "precincts": jpeg2000(600, precinct=1),
        "layers": jpeg2000(256, precinct=2, layers=2000),
        "tiles": encode(flat(RED, 800, 800), "JPEG2000", tile_size=(16, 16), num_resolutions=1),
        "cropped HEIC": cropped_heic(),
        "HEIC grid": heic(2048, tile_size=512),
        "thin AVIF": encode(Image.new("RGBA", (32_000, 1)), "AVIF", speed=10, subsampling="4:4:4"),
        "WebP groups": webp_of_many_groups(),
        "WebP groups in a TIFF": webp_tiff(webp_of_many_groups(), 1024),
        "TIFF tile": tiled.getvalue(),
        "TIFF strip": tall_last_strip(),
        "LERC tile": geotiff(flat(RED), compress="lerc", **tile),
        "mask's tile": geotiff(flat(RED), mask=flat(RED)[..., 0], compress="deflate", **tile),
    }
    model = Net().mix().save(tmp_path / "m", [resize(8, 8), NORMALIZE])
    cases = {name: (model, file, {"size": "model"}, "http") for name, file in files.items()}
    results = measure_requests(tmp_path, cases)
    del results["GDAL's own libraries"]  # They are counted once, for the whole process.
    assert not {
        name: result
        for name, result in results.items()
        if result["error"] or result["used"] - SLACK_MB > result["reserved"]
    }


def test_a_jpeg2000_palette_of_many_bands_is_refused():
    file = encode(flat(RED)[..., 0], "JPEG2000")
    table = struct.pack(">HB", 1, 200) + bytes([7]) * 200 + bytes(200)
    box = struct.pack(">I4s", 8 + len(table), b"pclr") + table
    start = file.index(b"jp2c") - 4
    with pytest.raises(UnsupportedImage, match="bands"):
        source_of(file[:start] + box + file[start:])


def test_an_ordinary_webp_reserves_little_for_tables():
    photo = Image.fromarray(clouds(320, 240, cell=20) ^ (noise(320, 240) & 3))
    half_clear = photo.copy()
    half_clear.putalpha(photo.getchannel(0))
    animated = {"save_all": True, "append_images": [photo.rotate(180)]}

    def table_bytes(image, **options):
        file = encode(image, "WEBP", method=1, quality=20, **options)
        return source_of(file).decoder_extra_bytes

    assert table_bytes(photo) == table_bytes(photo, **animated) == 0
    assert 0 < table_bytes(half_clear) < 8 * MB
    assert 0 < table_bytes(photo, lossless=True, **animated) < 8 * MB
    for colors in (2, 4, 16, 200):
        few = Image.fromarray(noise(320, 240)).quantize(colors)
        assert 0 < table_bytes(few, lossless=True) < 8 * MB


@pytest.mark.parametrize("transforms", ["", "predictor", "palette"])
def test_groups_of_a_webp_are_counted_behind_its_transforms(transforms):
    file = webp_of_many_groups(64, transforms)
    Image.open(io.BytesIO(file)).load()  # libwebp finds the stream whole.
    # Bytes after the stream's end make the bound by its length useless.
    padded = struct.pack("<4sI8sI", b"RIFF", 100_012, b"WEBPVP8L", 100_000) + file[20:]
    groups = 16 * (2 if transforms == "palette" else 16)
    assert source_of(padded.ljust(100_020, b"\0")).decoder_extra_bytes == groups * 21_000


def test_lossless_webp_in_a_tiff_is_read_within_a_small_budget(tmp_path):
    pixels = clouds(1024, 1024, cell=50) ^ (noise(1024, 1024) & 3)
    file = webp_tiff(encode(pixels, "WEBP", lossless=True, method=1, quality=0), 1024)
    model = Net().mix().save(tmp_path / "m", [resize(8, 8), NORMALIZE])
    model = segserve.load(model, max_memory_mb=500)
    assert (model.segment(file).mask == model.segment(pixels).mask).all()
    with pytest.raises(segserve.SegserveError, match="max_memory_mb"):
        model.segment(webp_tiff(webp_of_many_groups(), 1024))


@pytest.mark.filterwarnings("ignore:Dataset has no geotransform")
def test_only_the_webp_tiles_that_are_read_reserve_tables():
    plain = encode(flat(RED, 512, 512), "WEBP", lossless=True, method=0)
    tiles = [plain, plain, plain, webp_of_many_groups(512), plain, plain]
    layout = {"shape": (1024, 1536, 3), "dtype": "uint8", "tile": (512, 512)}
    tifffile.imwrite(file := io.BytesIO(), iter(tiles), compression="zlib", **layout)
    context = RequestContext(Scheduler(1, MemoryBudget(200 * MB, 0)))
    source = open_source(with_tags(file.getvalue(), None, {259: 50001}), context)
    for window in (Window(0, 0, 1536, 512), Window(512, 0, 1024, 1024)):
        assert (source.samples((0, 1, 2), window) == RED).all()
    with pytest.raises(segserve.SegserveError, match="max_memory_mb"):
        source.samples((0, 1, 2), Window(511, 511, 2, 2))
