"""segserve add."""

import hashlib
import io
import json
import shutil
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import onnx
import pytest
import yaml

import segserve
from parts import graphs
from parts.graphs import Net
from parts.pictures import GREEN, RED, flat
from parts.server import cli


@pytest.fixture
def source(tmp_path):
    return Net().mix().argmax().save(tmp_path / "zoo/road_v1.2", labels=["r", "g", "b"])


@pytest.fixture
def add(tmp_path):
    def run(*arguments, ok=True, env=None):
        before = sorted((tmp_path / "model_store").rglob("*"))
        done = cli("add", *arguments, ok=ok, env=env, cwd=tmp_path)
        assert ok or sorted((tmp_path / "model_store").rglob("*")) == before
        return done.stderr

    return run


@pytest.fixture
def web(tmp_path):
    server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    )
    threading.Thread(target=server.serve_forever).start()
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()
    server.server_close()


def green_is(folder):
    result = segserve.load(folder).segment(flat(GREEN))
    return result.classes[result.mask[0, 0]].name


@pytest.mark.slow
def test_folder_is_added_and_replaced_only_with_force(tmp_path, add, source):
    add(source)
    assert "--force" in add(source, "--labels", "x,y,z", ok=False)
    assert green_is(tmp_path / "model_store/road_v1.2") == "g"
    assert "adaptive" in add(
        graphs.bad_adaptive_pool().save(tmp_path / "bad"),
        "--name",
        "road_v1.2",
        "--force",
        ok=False,
    )
    add(source, "--labels", "x,y,z", "--force")
    assert green_is(tmp_path / "model_store/road_v1.2") == "y"
    assert "cannot name" in add(source, "--name", "../up", ok=False)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_archive_from_a_url_with_its_sha256(tmp_path, add, source, web, kind):
    archive = tmp_path / shutil.make_archive(tmp_path / "道 路", kind, tmp_path, "zoo")
    assert "sha256" in add(f"{web}/{archive.name}", "--sha256", "0" * 64, ok=False)
    assert "100%" in add(
        f"{web}/{archive.name}?v=1", "--sha256", hashlib.sha256(archive.read_bytes()).hexdigest()
    )
    assert green_is(tmp_path / "model_store/道 路") == "g"
    archive.write_bytes(archive.read_bytes()[:-60])
    add(archive, "--name", "cut", ok=False)


def test_bare_onnx_from_the_hub(tmp_path, add, source, web):
    (repo := tmp_path / "owner/repo/resolve/main").mkdir(parents=True)
    shutil.copy(source / "model.onnx", repo / "people.onnx")
    flags, hub = (
        ["--size", "64x32", "--mean", "0.4,0.5,0.6", "--std", 0.25, "--labels", "a", "no", "c"],
        {"HF_ENDPOINT": web},
    )
    assert "404" in add("hf:owner/repo/absent.onnx", ok=False, env=hub)
    add("hf:owner/repo/people.onnx", *flags, env=hub)
    assert yaml.safe_load((tmp_path / "model_store/people/deploy.yaml").read_text())["Deploy"][
        "transforms"
    ] == [
        {"type": "Resize", "target_size": [64, 32]},
        {"type": "Normalize", "mean": [0.4, 0.5, 0.6], "std": [0.25]},
    ]
    assert green_is(tmp_path / "model_store/people") == "no"


def test_external_weights_come_along(tmp_path, add):
    onnx.save(
        graphs.many_classes(400).model(),
        tmp_path / "big.onnx",
        save_as_external_data=True,
        location="w.bin",
    )
    add("big.onnx", "--preset", "imagenet")
    (tmp_path / "w.bin").unlink()
    assert len(segserve.load(tmp_path / "model_store/big").classes) == 400


def test_no_archive_member_lands_outside(tmp_path, add):
    for index, name in enumerate(["../../../../out", f"{tmp_path}/out", r"..\..\..\..\out"]):
        with zipfile.ZipFile(tmp_path / f"{index}.zip", "w") as archive:
            archive.writestr(name, "x")
        assert "leaves its folder" in add(f"{index}.zip", ok=False)
    with tarfile.open(tmp_path / "link.tar", "w") as archive:
        link = tarfile.TarInfo("up")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        archive.addfile(link)
        archive.addfile(tarfile.TarInfo("up/out"), io.BytesIO())
    assert "is a link" in add("link.tar", ok=False)
    assert not (tmp_path / "out").exists()


def test_onnx_file_brings_only_its_own_config(tmp_path, add, source):
    add(source / "model.onnx", "--std", 0.2)
    assert green_is(tmp_path / "model_store/road_v1.2") == "g"
    shutil.copy(source / "model.onnx", source / "stranger.onnx")
    assert "--preset" in add(source / "stranger.onnx", ok=False)
    add(source / "stranger.onnx", "--preset", "unscaled")
    assert green_is(tmp_path / "model_store/stranger") == "1"


def test_wrong_sources_get_a_message(tmp_path, add, source):
    archive = tmp_path / shutil.make_archive(tmp_path / "road", "xztar", tmp_path, "zoo")
    content = archive.read_bytes()
    archive.write_bytes(content[:300] + bytes(50) + content[350:])
    add(archive, ok=False)
    assert "cannot download" in add("http://[bad/m.zip", ok=False)
    assert "give its folder" in add(source / "deploy.yaml", ok=False)


@pytest.mark.parametrize("kind", ["tar", "gztar"])
def test_tar_that_is_cut_between_members_or_fails_its_checksum_is_refused(
    tmp_path, add, source, kind
):
    archive = tmp_path / shutil.make_archive(tmp_path / "road", kind, tmp_path, "zoo")
    content = bytearray(archive.read_bytes())
    if kind == "tar":
        with tarfile.open(archive) as opened:
            del content[opened.getmembers()[-1].offset :]
    else:
        content[-8] ^= 1  # This is gzip's CRC.
    archive.write_bytes(content)
    assert "get it again" in add(archive, ok=False)


def test_external_weights_may_be_links_as_in_the_hubs_cache(tmp_path, add):
    (snapshot := tmp_path / "snapshot").mkdir()
    model = graphs.many_classes(400).model()
    onnx.save(model, snapshot / "big.onnx", save_as_external_data=True, location="w.bin")
    for blob, name in enumerate(["big.onnx", "w.bin"]):
        (snapshot / name).symlink_to((snapshot / name).rename(tmp_path / f"blob{blob}"))
    add(snapshot / "big.onnx", "--preset", "imagenet")
    assert len(segserve.load(tmp_path / "model_store/big").classes) == 400


def test_force_keeps_the_old_serve_yaml_while_its_classes_fit(tmp_path, add, source):
    add(source, "--name", "m")
    (tmp_path / "model_store/m/serve.yaml").write_text("labels: [x, y, z]  # Mine.\ntile: 64\n")
    add(Net().mix().save(tmp_path / "retrained"), "--name", "m", "--force")
    assert "# Mine." in (tmp_path / "model_store/m/serve.yaml").read_text()
    add(graphs.many_classes(5).save(tmp_path / "five"), "--name", "m", "--force")
    assert [item.name for item in segserve.load(tmp_path / "model_store/m").classes] == [*"01234"]
    add(source, "--name", "m", "--force")
    assert green_is(tmp_path / "model_store/m") == "g"


def test_model_that_would_fail_the_servers_warm_up_is_not_added(tmp_path, add):
    folder = graphs.squares_only().save(
        tmp_path / "squares", [graphs.resize(96, 64), graphs.NORMALIZE]
    )
    add(folder, ok=False)


@pytest.mark.parametrize("part", ["", "2", "2/model.onnx"])
def test_source_with_versions_gives_the_one_that_it_serves_with_its_shared_files(
    tmp_path, add, part
):
    road = Net().mix(-np.eye(3)).save(tmp_path / "road/3").parent
    (Net().mix().save(road / "2") / "deploy.yaml").rename(road / "deploy.yaml")
    (road / "serve.yaml").write_text("version: 2\nlabels: [r, g, b]")
    add(road / part, "--name", "m")
    assert green_is(tmp_path / "model_store/m") == "g"


def test_force_keeps_nothing_that_the_old_exporter_said(tmp_path, add):
    for processor, names in (("MobileViT", "abc"), ("Segformer", "rgb")):
        (folder := tmp_path / processor).mkdir()
        onnx.save(Net().mix().model(), folder / "model.onnx")
        config = {"image_processor_type": f"{processor}ImageProcessor"}
        (folder / "preprocessor_config.json").write_text(json.dumps(config))
        (folder / "config.json").write_text(json.dumps({"id2label": dict(enumerate(names))}))

    def red_is():
        result = segserve.load(tmp_path / "model_store/m").segment(flat(RED))
        return result.classes[result.mask[0, 0]].name

    add(tmp_path / "MobileViT", "--name", "m", "--size", 128)
    assert red_is() == "c"  # Its processor gives BGR.
    add(tmp_path / "Segformer", "--name", "m", "--force")
    assert red_is() == "r"
