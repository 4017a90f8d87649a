"""What work reserves, against what it is measured to take."""

import io
import json
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import cv2
import numpy as np
import onnx
import pytest
import tifffile
from PIL import Image

from parts import PORTRAIT, ROOT, graphs, weighty
from parts.graphs import NORMALIZE, Net, many_classes, resize
from parts.instances import FIXTURES, constant_outputs, copied
from parts.pictures import RED, clouds, encode, flat, noise, png_chunk
from parts.rasters import brightest_band, geotiff
from parts.server import wait_for
from segserve.formats.outputs import OUTPUTS
from segserve.imaging.resampler import Resampler1D
from segserve.models.folder import read_manifest
from segserve.predictors.instances.families import FAMILIES, family_of
from segserve.system import cache

SLACK_MB = 8  # The budget sets more than this aside for code and stacks that are paged in.
SIDE = 2000


def gauge(*cases):
    done = subprocess.run(
        [sys.executable, "-m", "parts.gauge"],
        input=json.dumps(cases, default=str),
        cwd=ROOT / "tests",
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def over_budget(results):
    """The cases that took more than they reserved, or reserved so much that they would starve."""
    return {
        name: result
        for name, result in results.items()
        if not result["used"] - SLACK_MB <= result["reserved"] <= 4 * result["used"] + 80
    }


def measure_requests(folder, cases, writers_alone=()):
    """`cases` gives each name a model, a file's bytes, options, and the protocol.

    Of the names in `writers_alone`, only the writing is measured.
    """
    listed = []
    for name, (model, file, options, via) in cases.items():
        image = folder / f"{id(file)}.image"
        if not image.exists():  # Many cases share one large file.
            image.write_bytes(file)
        case = {"model": model, "image": image, "options": options, "via": via}
        listed.append(case | {"writer_alone": name in writers_alone})
    return dict(zip(cases, gauge(*listed), strict=True))


def turned():
    exif = Image.Exif()
    exif[274] = 6
    return exif


def tiff(array, **options):
    tifffile.imwrite(file := io.BytesIO(), array, **options)
    return file.getvalue()


@pytest.mark.slow
def test_worst_file_of_each_format_takes_no_more_than_it_reserves(tmp_path):
    photo, deep = Image.fromarray(clouds(SIDE, SIDE, cell=50)), noise(SIDE, SIDE, 4, np.uint16)
    clear, frames = photo.convert("RGBA"), {"save_all": True, "append_images": [photo.rotate(180)]}
    clear.putalpha(photo.getchannel(0))
    plain = Image.new("RGBA", photo.size, "red")
    animation = {"save_all": True, "append_images": [Image.new("RGBA", photo.size)]}
    files = {
        "JPEG": encode(photo, "JPEG", exif=turned()),
        "JPEG, CMYK": encode(photo.convert("CMYK"), "JPEG", exif=turned()),
        "JPEG, progressive CMYK": encode(photo.convert("CMYK"), "JPEG", progressive=True),
        "PNG": encode(plain, exif=turned()),
        "PNG, 16 bits": cv2.imencode(".png", deep | 0xFFFE)[1].tobytes(),
        "PNG, animated": encode(plain, disposal=1, **animation),
        "BMP": encode(photo, "BMP"),
        "GIF": encode(photo.convert("L"), "GIF", disposal=2, transparency=0, **frames),
        "WebP": encode(plain, "WEBP", lossless=True, method=0, exif=turned()),
        "WebP, animated": encode(plain, "WEBP", lossless=True, method=0, **animation),
        "AVIF": encode(clear, "AVIF", speed=10, subsampling="4:4:4", exif=turned()),
        "TIFF, one strip": tiff(deep[..., :3] | 0xFFFE, compression="zlib", rowsperstrip=SIDE),
        "TIFF, alpha": tiff(deep | 0xFFFE, compression="zlib", rowsperstrip=SIDE),
        "JPEG 2000": encode(clear, "JPEG2000", quality_layers=[40]),
        "PPM, 16 bits": cv2.imencode(".ppm", deep[..., :3])[1].tobytes(),
        "TIFF, huge tile": tiff(flat(RED), compression="zlib", tile=(4096, 4096)),
    }
    model = Net().mix().save(tmp_path / "m", [resize(8, 8), NORMALIZE])
    cases = {name: (model, file, {"size": "model"}, "http") for name, file in files.items()}
    results = measure_requests(tmp_path, cases)
    assert not any(result["error"] for result in results.values()) and not over_budget(results)


def test_small_file_that_claims_much_takes_no_more_than_it_reserves(tmp_path):
    png, size = encode(flat(RED)), struct.pack("<HH", 13_000, 13_000)
    bomb = png_chunk(b"zTXt", b"note\0\0" + zlib.compress(bytes(1_000_000)))
    animated = encode(
        flat(RED), save_all=True, append_images=[Image.new("RGB", (32, 24))], disposal=1
    )
    overlapping = b"II*\0\x08\0\0\0\x88\x13"  # These 5000 tags each claim the whole directory.
    overlapping += b"".join(struct.pack("<HHII", tag, 7, 60_000, 8) for tag in range(5000)) + bytes(
        4
    )
    files = {
        "GIF": b"GIF89a"
        + size
        + b"\x80"
        + bytes(8)
        + b"!\xf9\x04\x08\0\0\0\0,\0\0\0\0"
        + size
        + b"\0\x02\x02D\x01\0;",
        "animated PNG": png[:8]
        + png_chunk(b"IHDR", struct.pack(">II", 13_000, 13_000) + png[24:29])
        + animated[33:],
        "PNG text": png[:33] + 300 * bomb + png[33:],
        "TIFF tags": overlapping,
        "EXIF tags": b"\xff\xd8\xff\xe1"
        + (len(overlapping) + 8).to_bytes(2)
        + b"Exif\0\0"
        + overlapping
        + encode(flat(RED), "JPEG")[20:],
    }
    model = Net().mix().save(tmp_path / "m")
    results = measure_requests(tmp_path, {n: (model, f, {}, "http") for n, f in files.items()})
    errors = ["image_too_large", "image_too_large", None, "damaged_image", None]
    assert [result["error"] for result in results.values()] == errors
    assert max(result["used"] for result in results.values()) < 2 * SLACK_MB


def rf_detr(folder):
    """It finds three instances in any photo, and each is in many parts all over it."""
    about = {"task": "segment", "input_shape": [1, 3, 32, 32], "means": [0] * 3, "stds": [1] * 3}
    boxes, logits = np.full((1, 3, 4), 0.5), 9 * np.eye(3)[None]
    masks = np.random.default_rng(0).normal(size=(1, 3, 16, 16))
    metadata = {"rfdetr_inference": json.dumps(about | {"num_select": 3})}
    return constant_outputs(folder, [boxes, logits, masks], metadata)


def cases_of_outputs(folder):
    """Each format of each row of the table, and its value in Python, for both kinds of result."""
    photo = geotiff(noise(1600, 1500))
    models = {
        "semantic": many_classes(2).save(folder / "semantic", [resize(32, 32), NORMALIZE]),
        "instances": rf_detr(folder / "instances"),
    }
    cases = {}
    for (output, row), (kind, model) in product(OUTPUTS.items(), models.items()):
        writers = getattr(row, kind)
        if writers:
            # An instance model shrinks a raster this much only when it is told to.
            asked = {"output": output} | ({"tile": "none"} if kind == "instances" else {})
            for form in writers.files:
                options = asked | {"format": form}
                if row.is_cutout and form == "jpeg":
                    options["background"] = "white"
                cases[f"{kind} {output} {form}"] = (model, photo, options, "http")
            cases[f"{kind} {output} in Python"] = (model, photo, asked, "python")
    return cases


def cases_of_outlines(folder):
    """Masks of noise, whose corners take more memory than their pixels."""
    small, placed = encode(noise(300, 300), "BMP"), geotiff(noise(500, 500))
    two, many = (many_classes(count).save(folder / f"outlines{count}") for count in (2, 19))
    outlines = {"output": "polygons"}
    return {
        "many polygons in Python": (many, small, outlines, "python"),
        "long polygons": (two, placed, outlines, "http"),
        "corners join": (two, placed, outlines | {"connectivity": 8}, "http"),
        "simplify": (two, small, outlines | {"simplify": 50}, "http"),
        "wgs84": (two, placed, outlines | {"crs": "wgs84"}, "http"),
    }


def cases_of_families(folder):
    """A model of each row of the table. A new family needs only a folder among the fixtures."""
    photos = {
        path.parent: path.parent / "photos/wide.png" for path in FIXTURES.glob("*/model.onnx")
    }
    photos[rf_detr(folder / "rf_detr")] = FIXTURES / "yolo-seg/photos/wide.png"
    cases, covered = {}, []
    for model, path in sorted(photos.items()):
        family = family_of(read_manifest(model, "m").config)
        if not family:
            continue
        covered.append(family)
        if family.task_doubt:
            model = copied(model.name, folder / model.name, "task: instance")
        cases[model.name] = (
            model,
            encode(Image.open(path).resize((1600, 1500)), "BMP"),
            {},
            "http",
        )
    assert not [family.title for family in FAMILIES if family not in covered]
    return cases


def cases_of_options(folder):
    """What the tables do not list: options, protocols, and masks of noise."""
    small = encode(noise(400, 400), "BMP")
    middling, large = encode(noise(800, 800), "BMP"), encode(noise(1600, 1500), "BMP")
    raster, deep = geotiff(noise(1600, 1500), nodata=0), geotiff(noise(1500, 1500, 8, np.uint16))
    deep_png = cv2.imencode(".png", noise(1600, 1500, 3, np.uint16))[1]
    one, two, many = (many_classes(count).save(folder / str(count)) for count in (1, 2, 19))
    coarse = many_classes(19).save(folder / "coarse", [resize(400, 400), NORMALIZE])
    multi = many_classes(5).save(folder / "multi", scores="multilabel")
    cubic = many_classes(2).save(folder / "cubic", [resize(64, 64, interp="CUBIC"), NORMALIZE])
    scaled = many_classes(2).save(folder / "scaled", resolution=0.4)
    bands = brightest_band(folder / "bands", 8)
    by_http = {
        "mask of noise": (two, large, {}),
        "one channel": (one, large, {}),
        "activations": (graphs.slow(2).save(folder / "deep"), large, {}),
        "tiles": (many, large, {"tile": 256, "stride": 128}),
        "flips and scales": (coarse, large, {"flip": "both", "scales": "1,2"}),
        "RLE of noise": (two, large, {"format": "json"}),
        "RLE, multilabel": (multi, middling, {"format": "json"}),
        "array": (coarse, large, {"format": "json", "encoding": "array"}),
        "numbers": (two, large, {"output": "confidence", "encoding": "array"}),
        "eight bands": (bands, deep, {"range": "0,9000", "tile": 256}),
        "overlay of bands": (bands, deep, {"output": "overlay", "tile": 256}),
        "range of a PNG": (cubic, deep_png, {"range": "0,9"}),
        "TIFF with nodata": (two, raster, {"format": "tiff", "output": "probabilities"}),
        "resolution": (scaled, raster, {"tile": 256}),
        "blur": (cubic, large, {"output": "cutout", "background": "blur"}),
        "enlarged matte": (cubic, encode(noise(1920, 1080), "BMP"), {"output": "cutout"}),
        "min_area": (two, large, {"min_area": 20}),
        "many regions": (many, small, {"output": "regions"}),
        "many polygons": (many, small, {"output": "polygons"}),
        "regions, sieved": (two, middling, {"output": "regions", "min_area": 9, "connectivity": 8}),
    }
    return {name: (*case, "http") for name, case in by_http.items()} | {
        "Hugging Face": (coarse, large, {}, "hf"),
        "PaddleX": (coarse, large, {}, "paddlex"),
        "Open Inference": (two, large, {"output": "confidence"}, "v2"),
    }


@pytest.mark.slow
def test_every_output_family_and_option_takes_no_more_than_it_reserves(tmp_path):
    placed = {"output": "polygons", "crs": "wgs84"}
    first = (Net().mix().save(tmp_path / "m"), geotiff(flat(RED)), placed, "http")
    of_writers = cases_of_outputs(tmp_path) | cases_of_outlines(tmp_path)
    cases = {"GDAL's own libraries": first} | of_writers | cases_of_families(tmp_path)
    cases |= cases_of_options(tmp_path)
    results = measure_requests(tmp_path, cases, writers_alone=of_writers)
    del results["GDAL's own libraries"]  # They are counted once, for the whole process.
    assert not {name: result["error"] for name, result in results.items() if result["error"]}
    assert not over_budget(results)


@pytest.mark.slow
def test_load_reserves_its_peak_and_a_model_counts_for_what_it_keeps(tmp_path):
    cases = {
        "the first, which also starts onnxruntime": {"model": Net().mix().save(tmp_path / "a")},
        "portrait": {"model": PORTRAIT},
        "many nodes": {"model": graphs.slow(200).save(tmp_path / "b", [resize(8, 8), NORMALIZE])},
        "merged away": {"model": graphs.heavy(40).save(tmp_path / "c")},
        "heavy": {"model": graphs.heavy(40).save(tmp_path / "d"), "optimize": False},
        "two sessions": {
            "model": graphs.heavy(40).save(tmp_path / "e"),
            "optimize": False,
            "threads": 2,
        },
    }
    results = dict(list(zip(cases, gauge(*cases.values()), strict=True))[1:])
    assert not over_budget(results)
    assert results["heavy"]["kept"] > 30
    for result in results.values():
        kept = max(0, result["kept"])  # A load may also free what an earlier one left.
        assert kept - SLACK_MB <= result["resident"] <= 1.5 * kept + 4, results


@pytest.mark.slow
def test_load_reserves_its_peak_wherever_the_weights_are_and_whatever_they_become(tmp_path):
    nets = {
        "the first, which also starts onnxruntime": Net().mix(),
        "one tensor": weighty.one_tensor(),
        "small tensors": weighty.small_tensors(),
        "Constant node": weighty.constant_node(),
        "list of float32": weighty.listed(np.float32),
        "list of float16": weighty.listed(np.float16),
        "branches": weighty.in_branches(),
        "float16": weighty.float16(),
        "int8, folded": weighty.int8_folded(),
        "int8, widened in each run": weighty.int8_widened_in_each_run(),
        "ConstantOfShape": weighty.constant_of_shape(),
        "Expand": weighty.expanded(),
        "packed matrix": weighty.shared_matrix(),
        "Winograd": weighty.wide_convolutions(),
        "attention": weighty.attention((1, 3, 128, 128)),
    }
    cases = {name: {"model": net.save(tmp_path / name)} for name, net in nets.items()}
    external = weighty.with_external_weights(weighty.in_branches().save(tmp_path / "external"))
    cases["external file"] = {"model": external}
    cases["two sessions"] = cases["one tensor"] | {"threads": 2}
    results = dict(list(zip(cases, gauge(*cases.values()), strict=True))[1:])
    assert not any(result["error"] for result in results.values())
    # What is counted too high keeps a model that fits from loading.
    assert not {
        name: result
        for name, result in results.items()
        if not result["used"] - SLACK_MB <= result["reserved"] <= 1.5 * result["used"] + 50
    }


@pytest.mark.slow
def test_request_to_a_graph_with_attention_takes_no_more_than_it_reserves(tmp_path):
    model = weighty.attention(stride=8).save(tmp_path / "m")
    cases = {side: (model, encode(noise(side, 400), "BMP"), {}, "http") for side in (300, 900)}
    results = measure_requests(tmp_path, cases)
    assert results[900]["used"] > 100 and not over_budget(results)


@pytest.mark.slow
@pytest.mark.parametrize("clients", [1, 5], ids=["one by one", "together"])
def test_pinned_versions_that_fill_the_budget_load_within_it(tmp_path, serve, clients):
    graph = weighty.one_tensor().model()
    for version in range(1, 7):
        folder = Net().save(tmp_path / "m" / str(version))
        onnx.save(graph, folder / "model.onnx")
    server = serve(tmp_path, "--threads", 2, "--max-memory-mb", 365)
    with ThreadPoolExecutor(clients) as pool:
        replies = pool.map(lambda n: server.segment(encode(flat(RED)), f"m@{n}"), range(1, 6))
        assert [reply.status_code for reply in replies] == [200] * 5
    assert server.peak_mb < 365


def test_python_keeps_to_its_limit_with_many_threads(tmp_path):
    program = """
import re, sys
from concurrent.futures import ThreadPoolExecutor
import segserve
model = segserve.load(sys.argv[1], max_memory_mb=300, threads=4)
def attempt(job):
    try:
        model.segment(job[0], output=job[1])
    except segserve.SegserveError as error:
        return error.code
print(list(ThreadPoolExecutor(6).map(attempt, [(sys.argv[2], "polygons"), *[(sys.argv[2], "mask")] * 5])))
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""
    (image := tmp_path / "noise.bmp").write_bytes(encode(noise(500, 500), "BMP"))
    command = [sys.executable, "-c", program, many_classes(19).save(tmp_path / "m"), image]
    errors, peak = subprocess.check_output(command, text=True).splitlines()
    assert errors == str(["memory_limit", *[None] * 5]) and int(peak) < 300 << 10


@pytest.mark.slow
def test_many_small_models_leave_room_for_a_photo_and_a_large_one_is_refused(tmp_path, serve):
    for index in range(20):
        (tmp_path / str(index)).symlink_to(PORTRAIT)
    graphs.heavy(90).save(tmp_path / "large")
    # The process itself takes tens of megabytes more in some installs than in others.
    server = serve(tmp_path, "--threads", 1, "--max-memory-mb", 420)
    assert "max_memory_mb" in wait_for(lambda: server.model("large")["error"])
    photo = encode(flat(RED, 4000, 3000), "JPEG")
    with ThreadPoolExecutor(3) as clients:
        for reply in clients.map(server.segment, [photo] * 3, "012"):
            assert reply.status_code == 200, reply.text
    assert server.peak_mb < 420


def test_cache_of_tables_is_bounded_in_bytes():
    tables = [Resampler1D.linear(100, side) for side in range(60_000, 60_040)]
    kept = [
        table for table in tables if any(table is value for value, _ in cache._entries.values())
    ]
    assert tables[-1] is Resampler1D.linear(100, 60_039)
    assert sum(table.first.nbytes + table.weights.nbytes for table in kept) <= cache.CACHE_BYTES


@pytest.mark.outside
def test_heic_photos_take_no_more_than_they_reserve(tmp_path, outside):
    model = Net().mix().save(tmp_path / "m", [resize(8, 8), NORMALIZE])
    files = [path for path in outside.rglob("*") if path.suffix.lower() == ".heic"]
    results = measure_requests(
        tmp_path, {str(f): (model, f.read_bytes(), {}, "http") for f in files}
    )
    whole = {name: result for name, result in results.items() if not result["error"]}
    assert whole and all(r["used"] - SLACK_MB <= r["reserved"] for r in whole.values()), whole
