"""What an earlier run left, or a write that failed, does not pass for a result."""

import resource
import subprocess
import sys

import pytest
import rasterio

import segserve
from parts.graphs import Net
from parts.pictures import decode, encode, noise, put
from parts.rasters import blobs, geotiff, painted
from parts.server import cli

IDS = blobs(300, 200)


def test_overviews_of_the_old_result_go_with_it(tmp_path):
    model, out = segserve.load(Net().mix().save(tmp_path / "m")), tmp_path / "out.tif"
    model.save(geotiff(painted(IDS * 0)), out)
    with rasterio.Env(TIFF_USE_OVR=True), rasterio.open(out, "r+") as old:
        old.build_overviews([4])
    assert (tmp_path / "out.tif.ovr").exists()
    model.save(geotiff(painted(IDS * 0 + 2)), out)
    with rasterio.open(out) as new:
        assert (new.read(1, out_shape=(50, 75)) == 2).all()


def test_skip_existing_skips_only_what_this_model_made_of_this_image(work):
    def run(*flags):
        said = cli("segment", "in", "-o", "out", "--skip-existing", *flags, cwd=work).stderr
        return "1 skipped" in said, decode((work / "out/a.png").read_bytes())

    put(work / "in/a.png", encode(painted(IDS)))
    assert [run()[0], run()[0]] == [False, True]
    put(work / "in/a.png", encode(painted(2 - IDS)))
    assert (run()[1] == 2 - IDS).all()
    Net().mix([[0, 0, 4], [0, 4, 0], [4, 0, 0]]).save(work / "model_store/road")
    assert (run()[1] == IDS).all()
    assert run("--roi", "0,0,9,9")[1].shape == (9, 9)


@pytest.mark.parametrize(
    "flags",
    ["", "--format tiff", "--format tiff --max-megapixels 0.01 --tile 128"],
    ids=str,
)
def test_full_disk_fails_by_name_and_leaves_no_file(work, flags):
    put(work / "in/a.tif", geotiff(noise(600, 600)))
    done = subprocess.run(
        [sys.executable, "-m", "segserve", "segment", "in", "-o", "out", *flags.split()],
        cwd=work,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)),
    )
    assert done.returncode == 1 and "cannot write out/a." in done.stderr
    assert not list(work.glob("out/*"))
