"""Small files whose headers make a decoder allocate far more than their pixels."""

import io
import struct

import pytest
import tifffile
from PIL import Image

from parts.graphs import NORMALIZE, Net, resize
from parts.inside import source_of
from parts.pictures import RED, encode, flat, noise
from parts.rasters import geotiff
from scheduling.test_memory import SLACK_MB, measure_requests
from segserve.errors import UnsupportedImage
from segserve.imaging.io.tiff_directories import with_tags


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


def webp_of_many_groups():
    """A lossless WebP of 1024 by 1024, in which each block of 4 by 4 has its own Huffman codes."""

    def bits(value, count):
        return format(value, f"0{count}b")[::-1]  # The lowest bit comes first.

    only_zero = "1000"
    any_byte = "0" + bits(8, 4) + "000" * 11 + bits(1, 3) + "1" + bits(3, 3) + bits(254, 8)
    heading = bits(0x2F, 8) + 2 * bits(1023, 14) + "0000" + "001" + bits(0, 3)
    numbers = "".join(bits(group, 16) for group in range(65_536))
    stream = heading + "0" + 2 * any_byte + 3 * only_zero + numbers + 65_536 * 5 * only_zero
    body = int(stream[::-1], 2).to_bytes(len(stream) // 16 * 2 + 8, "little")
    return struct.pack("<4sI8sI", b"RIFF", len(body) + 12, b"WEBPVP8L", len(body)) + body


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


def test_only_the_lossless_part_of_a_webp_reserves_tables():
    photo = Image.fromarray(noise(256, 256))
    half_clear = photo.copy()
    half_clear.putalpha(photo.getchannel(0))
    animated = {"save_all": True, "append_images": [photo.rotate(180)]}

    def table_bytes(image, **options):
        return source_of(encode(image, "WEBP", method=0, **options)).decoder_extra_bytes

    assert table_bytes(photo) == table_bytes(photo, **animated) == 0
    # Each of the 4096 blocks could have five tables of a kilobyte or more.
    assert table_bytes(half_clear) > 4096 * 5000
    assert table_bytes(photo, lossless=True, **animated) > 4096 * 5000
