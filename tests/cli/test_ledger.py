"""segserve segment loses nobody's work, and keeps only the results that it would make again."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from rasterio.crs import CRS

from parts.commands import segment
from parts.pictures import BLUE, GREEN, RED, decode, encode, flat, put
from segserve.cli.segmenting import segment_run
from segserve.system.files import whole_file

RUN = ("in", "-o", "out")
RESUME = (*RUN, "--skip-existing")


@pytest.fixture(autouse=True)
def photos(work, monkeypatch):
    monkeypatch.chdir(work)
    save("in/a.png", GREEN)
    save("in/b.png", BLUE)


def save(path, color, form="PNG"):
    put(Path(path), encode(flat(color), form))


def class_in(path):
    return decode(Path(path).read_bytes())[0, 0]


def visible(folder="out"):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {str(p.relative_to(folder)): p.read_bytes() for p in files if "/." not in str(p)}


def coco_names(path="out/annotations.json"):
    return sorted(image["file_name"] for image in json.loads(Path(path).read_bytes())["images"])


def close_folder(monkeypatch, name):
    """Permissions would not stop root."""
    scandir = os.scandir

    def guarded(path):
        if str(path).endswith(name):
            raise PermissionError(errno.EACCES, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)


@pytest.mark.parametrize("flags", [(), ("--skip-existing",)], ids=str)
def test_foreign_and_edited_files_are_replaced_only_with_overwrite(flags):
    put(Path("out/a.png"), b"drawn")
    said = segment(*RUN, *flags, ok=False)
    assert "no record" in said and "--overwrite" in said and class_in("out/b.png") == 2
    put(Path("out/b.png"), b"corrected")
    assert "edited" in segment(*RUN, *flags, ok=False)
    assert visible() == {"a.png": b"drawn", "b.png": b"corrected"}
    segment(*RUN, *flags, "--overwrite")
    assert (class_in("out/a.png"), class_in("out/b.png")) == (1, 2)


@pytest.mark.parametrize(
    "command",
    [
        "in/a.png -o in",
        "in -o in/best",
        "in/a.png -o linked",
        "in/a.png -o in/best --output cutout --background-image in/best/a.png",
    ],
)
def test_overwrite_never_replaces_an_input(command):
    save("in/best/a.png", RED)
    Path("linked").mkdir()
    Path("linked/a.png").symlink_to("../in/a.png")
    before = visible("in")
    assert "replace the input" in segment(*command.split(), "--overwrite", ok=False)
    assert visible("in").items() >= before.items()


def test_corrected_mask_beside_its_photo_is_neither_an_input_nor_replaced():
    save("set/a.bmp", GREEN, "BMP")
    segment("set", "-o", "set")
    save("set/a.png", RED)
    before = visible("set")
    assert "edited" in segment("set", "-o", "set", ok=False) and visible("set") == before


def test_work_in_a_results_sidecar_is_kept_and_mere_statistics_are_not():
    segment(*RUN)
    band = '<PAMDataset><PAMRasterBand band="1">{}</PAMRasterBand></PAMDataset>'
    legend, statistics = Path("out/a.png.aux.xml"), Path("out/b.png.aux.xml")
    legend.write_text(band.format("<CategoryNames><Category>road</Category></CategoryNames>"))
    statistics.write_text(band.format('<Metadata><MDI key="STATISTICS_MEAN">2</MDI></Metadata>'))
    segment(*RUN)
    assert legend.exists() and statistics.exists()
    for name in "ab":
        save(f"in/{name}.png", RED)
    assert "a.png.aux.xml may hold somebody's work" in segment(*RUN, ok=False)
    assert legend.exists() and class_in("out/a.png") == 1 and not statistics.exists()
    segment(*RUN, "--overwrite")
    assert not legend.exists()


def during_the_first_result(monkeypatch, action):
    """Act once the network has run, and before its result takes its name."""
    record, actions = segment_run._Entry.record, [action]

    def late(entry, written):
        if actions:
            actions.pop()()
        record(entry, written)

    monkeypatch.setattr(segment_run._Entry, "record", late)


def test_file_that_is_saved_while_the_network_runs_is_kept(monkeypatch):
    during_the_first_result(monkeypatch, lambda: put(Path("out/a.png"), b"drawn"))
    segment("in/a.png", "-o", "out", ok=False)
    assert visible() == {"a.png": b"drawn"}


def test_photo_that_changes_while_the_network_runs_is_read_again(monkeypatch):
    during_the_first_result(monkeypatch, lambda: save("in/a.png", RED))
    segment("in/a.png", "-o", "out")
    assert class_in("out/a.png") == 0


@pytest.mark.parametrize(
    "name, before, after",
    [
        ("a.pgw", "1\n0\n0\n-1\n10\n10\n", "1\n0\n0\n-1\n99\n10\n"),
        ("a.pgw", None, "1\n0\n0\n-1\n10\n10\n"),
        ("a.PGW", None, "1\n0\n0\n-1\n10\n10\n"),
        ("a.wld", "1\n0\n0\n-1\n10\n10\n", None),
        ("a.png.aux.xml", None, "<PAMDataset></PAMDataset>"),
    ],
)
def test_resume_notices_a_sidecar(name, before, after):
    for content in (before, after):
        Path("in", name).unlink(missing_ok=True)
        if content:
            Path("in", name).write_text(content)
        said = segment(*RESUME)
    assert "1 written to out, 1 skipped" in said


def test_resume_notices_a_backdrop():
    for color, written in ((RED, 2), (RED, 0), (BLUE, 2)):
        save("beach.png", color)
        flags = ("--output", "cutout", "--background-image", "beach.png")
        assert f"{written} written" in segment(*RESUME, *flags)


@pytest.mark.parametrize(
    "flags, written",
    [
        ("--timeout 99", 0),
        ("--max-network-megapixels 3", 0),
        ("--preprocess graph", 2),
        ("--flip both", 2),
    ],
)
def test_resume_notices_only_what_can_change_a_result(flags, written):
    segment(*RUN)
    assert f"{written} written" in segment(*RESUME, *flags.split())


def test_tiling_that_nobody_asked_for_is_said_and_recorded():
    put(Path("in/a.png"), encode(flat(GREEN, 600, 600)))
    assert "tiled" not in segment(*RUN)
    said = segment(*RESUME, "--max-network-megapixels", 0.3)
    assert "a.png: tiled" in said and "1 written to out, 1 skipped" in said
    assert "2 skipped" in segment(*RESUME, "--max-network-megapixels", 0.3)
    assert "1 written" in segment(*RESUME)
    assert "tiled" not in segment(*RUN, "--tile", 256)


def test_damaged_record_vouches_for_nothing():
    segment(*RUN)
    for record in Path("out/.segserve").iterdir():
        record.write_bytes(record.read_bytes()[:50])
    assert "2 failed" in segment(*RESUME, ok=False)


@pytest.mark.parametrize("url", ["s3://bucket/masks", "https://example.com/a", "/vsis3/bucket"])
def test_url_is_refused_as_the_output(url):
    before = sorted(os.listdir())
    assert "URL" in segment("in", "-o", url, ok=False) and sorted(os.listdir()) == before


def test_inputs_that_cannot_be_read_fail(monkeypatch):
    save("in/closed/c.png", RED)
    for name in ("gone.png", "unmounted", "notes.txt"):
        Path("in", name).symlink_to("nowhere")
    Path("in/loop.png").symlink_to("loop.png")
    close_folder(monkeypatch, "closed")
    said = segment(*RUN, ok=False)
    assert all(name in said for name in ("closed", "gone.png", "unmounted", "loop.png"))
    assert "2 written to out, 4 failed" in said


def test_shards_agree_on_machines_that_can_read_different_files(monkeypatch):
    for name in ("in/0", "in/closed/c.png", "in/z/d.png", "in/z/e.png", "in/z/f.png", "more/g.png"):
        save(name, RED)
    segment("more", "in", "-o", "all", "--shard", "0/2")
    shutil.rmtree("more")
    for name in ("in/0", "in/a.png"):
        Path(name).unlink()
        Path(name).symlink_to("nowhere")
    close_folder(monkeypatch, "closed")
    segment("more", "in", "-o", "some", "--shard", "0/2", ok=False)
    unread = {"in/0.png", "in/a.png", "in/closed/c.png", "more/g.png"}
    assert visible("some").keys() == visible("all").keys() - unread != set()


KILLED = """
import os, signal, sys
from segserve.cli import main

left, replace = int(sys.argv.pop(1)), os.replace

def counted(source, target):
    global left
    left -= 1
    if not left:
        os.kill(os.getpid(), signal.SIGKILL)
    replace(source, target)

os.replace = counted
main()
"""


@pytest.mark.parametrize("rename", [2, 3], ids=["between record and result", "after a result"])
def test_run_resumes_after_sigkill(rename):
    segment(*RUN)
    for name in "ab":
        save(f"in/{name}.png", RED)
    command = [sys.executable, "-c", KILLED, str(rename), "segment", *RUN, "--threads", "1"]
    assert subprocess.run(command).returncode == -9
    assert list(Path("out").rglob("*.part"))
    assert f"{rename - 2} skipped" in segment(*RESUME)
    assert not list(Path("out").rglob("*.part"))
    assert (class_in("out/a.png"), class_in("out/b.png")) == (0, 0)


@pytest.mark.slow
@pytest.mark.parametrize("tool", ["yolo", "label-studio"])
def test_shards_write_at_once(tool):
    for number in range(58):
        save(f"in/{number % 4}/{number}.png", GREEN)
    command = [sys.executable, "-m", "segserve", "segment", *RUN, "--annotations", tool]
    shards = [subprocess.Popen([*command, "--shard", f"{n}/3"]) for n in range(3)]
    assert [shard.wait() for shard in shards] == [0, 0, 0]
    assert "0 written to out, 60 skipped" in segment(*RESUME, "--annotations", tool)


COCO = ("-o", "out", "--annotations", "coco")


def test_coco_file_keeps_the_entries_of_other_runs_and_of_images_that_fail():
    segment("in", *COCO)
    segment("mistyped", *COCO, ok=False)
    put(Path("in/a.png"), b"junk")
    segment("in", *COCO, ok=False)
    save("more/c.png", GREEN)
    segment("more", *COCO)
    assert coco_names() == ["a.png", "b.png", "c.png"]


def test_coco_file_lists_a_photo_once_when_a_second_folder_changes_its_name():
    segment("in", *COCO)
    save("more/a.png", RED)
    assert "same name" in segment("more", *COCO, ok=False)
    segment("in", "more", *COCO)
    assert coco_names() == ["in/a.png", "in/b.png", "more/a.png"]


def test_coco_files_of_another_split_do_not_go_out_of_date():
    for place in range(2):
        segment("in", *COCO, "--shard", f"{place}/2")
    save("in/c.png", GREEN)
    segment("in", *COCO)
    assert coco_names("out/annotations-0-of-2.json") == ["a.png", "c.png"]
    assert "another --shard" in segment("in", *COCO, "--shard", "0/2", ok=False)


@pytest.mark.parametrize("tool", ["coco", "yolo", "label-studio"])
def test_classes_change_for_all_of_a_folder_or_for_none_of_it(tool):
    flags = ("-o", "out", "--annotations", tool)
    segment("in", *flags)
    before = visible()
    assert "other classes" in segment("in/a.png", *flags, "--classes", 2, "--overwrite", ok=False)
    put(Path("in/a.png"), b"junk")
    segment("in", *flags, "--classes", 2, ok=False)
    assert visible() == before
    save("in/a.png", GREEN)
    segment("in", *flags, "--classes", 2)
    assert visible() != before


@pytest.mark.parametrize("tool, name", [("coco", "annotations.json"), ("yolo", "data.yaml")])
def test_foreign_file_for_the_folder_is_refused_before_anything_is_written(tool, name):
    put(Path("out", name), b"mine")
    assert "--overwrite" in segment(*RUN, "--annotations", tool, ok=False)
    assert os.listdir("out") == [name]


def pairs_for_ultralytics(out):
    """Each image that data.yaml leads to, and whether its label file is where Ultralytics looks."""
    train = yaml.safe_load(Path(out, "data.yaml").read_bytes())["train"]
    folders = [Path(out, name).resolve() for name in ([train] if isinstance(train, str) else train)]
    images = [path for folder in folders for path in folder.rglob("*.[pb][nm][gp]")]
    labels = ["/labels/".join(str(path).rsplit("/images/", 1))[:-3] + "txt" for path in images]
    return sorted((i.name, os.path.isfile(x)) for i, x in zip(images, labels, strict=True))


@pytest.mark.parametrize(
    "source, out, copies",
    [
        ("photos", "labels", 2),
        ("images", "labels", 0),
        ("images/train", "labels/train", 0),
        ("photos", "photos", 2),
    ],
)
def test_ultralytics_finds_every_label(source, out, copies):
    shutil.copytree("in", source)
    segment(source, "-o", out, "--annotations", "yolo")
    segment("mistyped", "-o", out, "--annotations", "yolo", ok=False)
    assert pairs_for_ultralytics(out) == [("a.png", True), ("b.png", True)]
    assert len(list(Path(out).glob("*.png"))) == copies


def test_label_file_that_passes_to_another_photo_leaves_the_first_behind():
    segment(*RUN, "--annotations", "yolo")
    Path("in/a.png").unlink()
    save("in/a.bmp", RED, "BMP")
    segment(*RUN, "--annotations", "yolo")
    assert pairs_for_ultralytics("out") == [("a.bmp", True), ("b.png", True)]


def test_labelme_file_is_made_again_where_its_path_to_the_image_would_break():
    segment(*RUN, "--annotations", "labelme")
    shutil.copytree("out", "deep/out")
    segment("in", "-o", "deep/out", "--annotations", "labelme", "--skip-existing")
    assert json.loads(Path("deep/out/a.json").read_bytes())["imagePath"] == "../../in/a.png"


@pytest.mark.parametrize(
    "folder, source, out", [("photos", "photos", "images/out"), ("set/images", "set", "out")]
)
def test_labels_that_ultralytics_would_not_find_are_refused(folder, source, out):
    shutil.copytree("in", folder)
    assert "would not find" in segment(source, "-o", out, "--annotations", "yolo", ok=False)
    assert not Path(out).exists()


YOLO = ("--annotations", "yolo")


def test_yolo_classes_do_not_change_under_another_folders_data_yaml():
    save("images/val/c.png", GREEN)
    whole, part = ("images", "-o", "labels", *YOLO), ("images/val", "-o", "labels/val", *YOLO)
    segment(*whole)
    segment(*part)
    before = visible("labels")
    for run in (whole, part):
        assert "lists other classes" in segment(*run, "--classes", "2", ok=False)
    assert visible("labels") == before


def test_yolo_classes_do_not_change_under_a_hand_made_label():
    segment(*RUN, *YOLO)
    shutil.copy("out/a.txt", "out/mine.txt")
    Path("out/notes.txt").write_text("2 photos so far")
    assert "mine.txt" in segment(*RUN, *YOLO, "--classes", "2", ok=False)
    Path("out/mine.txt").unlink()
    segment(*RUN, *YOLO, "--classes", "2")


@pytest.mark.parametrize("flags", [(), ("--annotations", "coco"), YOLO], ids=str)
def test_result_of_a_photo_that_has_moved_does_not_give_way_to_its_namesake(flags):
    segment(*RUN, *flags)
    before = visible()
    os.rename("in", "done")
    save("next/a.png", RED)
    assert "same name" in segment("next", "-o", "out", *flags, ok=False)
    assert visible() == before
    save("in/a.png", RED)  # A new photo at the old place does not make the result its own.
    segment("done", "-o", "out", *flags, "--skip-existing")
    assert visible() == before


def test_a_copy_that_lies_elsewhere_on_the_map_is_another_image():
    shutil.copytree("in", "east")
    for folder, left in (("in", 100), ("east", 9000)):
        Path(folder, "a.pgw").write_text(f"1\n0\n0\n-1\n{left}\n50\n")
        Path(folder, "a.prj").write_text(CRS.from_epsg(32633).to_wkt())
    flags = ("-o", "out", "--output", "polygons")
    segment("in", *flags)
    before = visible()
    assert segment("east", *flags, ok=False).count("same name") == 1
    assert visible() == before


@pytest.mark.parametrize("place", [0, 1])
def test_a_refused_namesake_does_not_move_an_entry_to_another_shard(place):
    for shard in ("0/2", "1/2"):
        segment("in", *COCO, "--shard", shard)
    save("next/0.png", RED)
    save("next/a.png", RED)
    segment("next", *COCO, "--shard", f"{place}/2", ok=place == 0)
    names = [name for index in (0, 1) for name in coco_names(f"out/annotations-{index}-of-2.json")]
    assert sorted(name for name in names if name != "0.png") == ["a.png", "b.png"]


def test_coco_file_follows_a_photo_that_is_renamed_in_a_renamed_folder():
    segment("in", *COCO)
    os.rename("in", "pics")
    os.rename("pics/a.png", "pics/e.png")
    segment("pics", *COCO)
    assert coco_names() == ["b.png", "e.png"]


def test_coco_file_keeps_one_root_for_a_folders_photos():
    save("in/val/c.png", RED)
    segment("in", *COCO)
    assert "rename only some" in segment("in/val", *COCO, ok=False)
    assert coco_names() == ["a.png", "b.png", "val/c.png"]


def test_partial_file_of_another_shard_stays_unless_it_is_abandoned():
    abandoned, foreign = Path(f"out/.{'0' * 16}-{'0' * 16}.part"), Path("out/.download.part")
    for path in (abandoned, foreign):
        put(path, b"old")
        os.utime(path, (0, 0))
    with whole_file(Path("out/b.png")) as partial:
        partial.write_bytes(b"the other shard's")
        segment(*RUN, "--shard", "0/2")
    assert Path("out/b.png").read_bytes() == b"the other shard's" and class_in("out/a.png") == 1
    assert foreign.exists() and not abandoned.exists()


def test_mask_does_not_replace_the_photo_of_a_training_set():
    segment(*RUN, *YOLO)
    before = visible()
    assert "another kind" in segment(*RUN, ok=False)
    assert visible() == before


def test_result_replaces_a_link_and_not_the_file_that_it_leads_to():
    segment(*RUN)
    Path("out/b.png").unlink()
    Path("out/b.png").symlink_to("a.png")
    segment(*RUN, "--overwrite")
    assert (class_in("out/a.png"), class_in("out/b.png")) == (1, 2)


def test_yolo_photo_that_is_redone_under_another_name_is_there_once():
    save("in/a.bmp", RED, "BMP")
    segment(*RUN, *YOLO)
    Path("in/a.bmp").unlink()
    segment(*RUN, *YOLO)
    assert "a.png" in visible() and not {"a.png.png", "a.png.txt"} & visible().keys()


def test_yolo_label_that_would_go_stale_beside_its_renamed_one_is_refused():
    shutil.copytree("in", "images")
    segment("images", "-o", "labels", *YOLO)
    before = visible("labels")
    save("images/a.bmp", RED, "BMP")
    assert "rename one" in segment("images", "-o", "labels", *YOLO, ok=False)
    assert visible("labels") == before
    segment("in", "-o", "in", *YOLO)
    save("more/c.png", RED)
    assert "would go on reading" in segment("in", "more", "-o", "in", *YOLO, ok=False)


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_coco_shards_list_a_photo_once_when_its_name_and_its_shard_change(order):
    save("more/c.png", RED)
    for folders in (["in"], ["more", "in"]):
        for place in order:
            segment(*folders, *COCO, "--shard", f"{place}/2")
    names = [name for n in order for name in coco_names(f"out/annotations-{n}-of-2.json")]
    assert sorted(names) == ["in/a.png", "in/b.png", "more/c.png"]


def test_file_or_pipe_in_the_way_is_named():
    Path("file").touch()
    assert "file is a file" in segment("in", "-o", "file/out", ok=False)
    os.mkdir("out")
    os.mkfifo("out/a.png")
    assert "is a pipe" in segment(*RUN, "--overwrite", ok=False)


@pytest.mark.parametrize("flags", [(), ("--annotations", "coco"), YOLO], ids=str)
def test_run_into_a_folder_of_links_leaves_the_folder_that_they_lead_to(flags):
    def contents():
        return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}

    segment(*RUN, *flags)
    before = contents()
    shutil.copytree(Path("out").absolute(), "links", copy_function=os.symlink)
    save("in/a.png", BLUE)
    segment("in", "-o", "links", *flags)
    assert contents() == before and visible("links") != visible("out")
