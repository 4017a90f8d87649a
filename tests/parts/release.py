"""The record of a release. To make one, check that release out and run this in tests/:

python -m parts.release released/COMMIT
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from parts import GOLDEN, PORTRAIT, ROOT
from parts.graphs import Net, many_classes, resize
from parts.instances import FIXTURES
from parts.pictures import decode, encode
from parts.server import Server, cli
from parts.surface import PHOTO, surface, task_surface

SAMPLE = GOLDEN / "images/chelsea.png"
EXPORTS = ROOT / "tests/exporters/models"
SHAPES = FIXTURES / "yolo-seg/photos/wide.png"
CLICK = {"points": "250,160"}


def request_for(name):
    """The photo and the options with which the model of this name is recorded."""
    if name.startswith("prompted"):
        return SHAPES, CLICK
    return SHAPES if name.startswith("instance") else SAMPLE, {}


def current_surface(scratch):
    return _semantic_surface(scratch) | _other_tasks_surface(scratch)


def _other_tasks_surface(scratch):
    store = scratch / "tasks"
    for version in ("1", "2"):
        shutil.copytree(FIXTURES / "yolo-seg", store / "things" / version)
    shutil.copytree(FIXTURES / "hf-sam", store / "sam")
    truth = FIXTURES / "yolo-seg/truth.json"
    commands = {
        "inspect things": ["inspect", store / "things", "--json"],
        "inspect sam": ["inspect", store / "sam", "--json"],
        "eval things": ["eval", SHAPES.parent, truth, "--model", store / "things", "--json"],
    }
    reports = {name: json.loads(cli(*command).stdout) for name, command in commands.items()}
    server = Server(store)
    try:
        queries = {"things": {}, "things@1": {}, "sam": CLICK}
        return task_surface(server, SHAPES.read_bytes(), queries, reports)
    finally:
        server.stop()


def _semantic_surface(scratch):
    server = Server(PORTRAIT)
    try:
        (scratch / "a.jpg").write_bytes(PHOTO)
        (scratch / "a.png").write_bytes(encode(decode(server.segment(PHOTO).content)))
        commands = {
            "inspect": ["inspect", PORTRAIT, "--json"],
            "eval": ["eval", scratch / "a.jpg", scratch / "a.png", "--model", PORTRAIT, "--json"],
            "check": ["check", PORTRAIT, "--json"],
        }
        return surface(server, {name: json.loads(cli(*c).stdout) for name, c in commands.items()})
    finally:
        server.stop()


def _write_models(store, scratch):
    """One folder for each way in which `add` and `export` write one."""
    net = many_classes(5).shrink(4).enlarge().argmax()
    padding = {"type": "Padding", "target_size": [128, 128]}
    imagenet = {"type": "Normalize", "mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
    steps = [resize(128, 96, keep_ratio=True), imagenet, padding]
    source = net.save(scratch / "source", steps, labels=list("abcde"), channel_order="bgr")
    bare = shutil.copy(source / "model.onnx", scratch / "bare.onnx")
    alpha = Net().mix([[6, -3, -3]], [-1.5]).then("Sigmoid").save(scratch / "alpha")
    flags = ["--size", "96x64", "--mean", "0.4,0.5,0.6", "--std", 0.25, "--labels", *"vwxyz"]
    cli("add", source, "--store", store, "--name", "added-folder")
    cli("add", bare, "--store", store, "--name", "added-file", "--mean", 0.5, "--std", 0.5)
    cli("add", bare, "--store", store, "--name", "added-file-with-flags", *flags)
    cli("export", source, "-o", store / "exported")
    cli(
        "export", source, "-o", store / "exported-folded", "--fold-normalize", "--output-op", "none"
    )
    fixed = ["--output-op", "softmax", "--input-shape", 1, 3, 128, 128]
    cli("export", source, "-o", store / "exported-fixed", *fixed)
    cli("export", alpha, "-o", store / "exported-alpha")
    cli("export", source, "-o", store / "exported-optimized", "--optimize")
    for preset in ("imagenet", "torchvision"):
        cli("add", bare, "--store", store, "--name", f"preset-{preset}", "--preset", preset)
    for preset in ("u2net", "modnet"):
        named = ["--name", f"preset-{preset}", "--preset", preset]
        cli("add", alpha / "model.onnx", "--store", store, *named)
    keys = {"tile": [96, 64], "stride": [64, 48], "bands": [3, 2, 1], "range": [10, 240]}
    cli("add", net.save(scratch / "added-with-serve-keys", **keys), "--store", store)
    for name in ("hf-maskformer", "mmdeploy-one-channel", "paddlers"):
        task = ["--task", "semantic"] if name == "hf-maskformer" else []
        cli("add", EXPORTS / name, "--store", store, "--name", f"added-{name}", *task)
        cli("export", EXPORTS / name, "-o", store / f"exported-{name}")

    for name in ("versioned", "versioned-pinned"):
        cli("add", source, "--store", store, "--name", name)
        cli("add", bare, "--store", store, "--name", name, "--version", "next", *flags)
    with (store / "versioned-pinned/serve.yaml").open("a") as file:
        file.write("version: 1\n")
    cli("add", source, "--store", store, "--name", "versioned-from-3", "--version", 3)

    instances = {
        "yolo": [FIXTURES / "yolo-seg/model.onnx"],
        "yolo-nms": [FIXTURES / "yolo-seg-nms", "--labels", "disc", "block", "wedge"],
        "mask-rcnn": [FIXTURES / "torchvision-maskrcnn/model.onnx"],
        "mask2former": [FIXTURES / "hf-mask2former-instance", "--task", "instance"],
        "panoptic": [FIXTURES / "hf-mask2former-instance", "--task", "panoptic"],
    }
    for name, arguments in instances.items():
        cli("add", *arguments, "--store", store, "--name", f"instance-{name}")
    cli("add", FIXTURES / "hf-sam", "--store", store, "--name", "prompted-sam")
    named = ["--name", "prompted-sam-labelled", "--labels", "lesion"]
    cli("add", FIXTURES / "hf-sam", "--store", store, *named)
    graphs = shutil.ignore_patterns("*.json", "extra")
    without_config = shutil.copytree(FIXTURES / "hf-sam", scratch / "sam", ignore=graphs)
    cli("add", without_config, "--store", store, "--name", "prompted-sam-without-config")


def record(folder):
    with tempfile.TemporaryDirectory() as scratch:
        _write_models(folder / "models", Path(scratch))
        lines = sorted(current_surface(Path(scratch)))
    (folder / "surface.txt").write_text("\n".join(lines) + "\n")
    (folder / "masks").mkdir()
    server = Server(folder / "models")
    names = {}
    for model in server.get("/models").json()["models"]:
        photo, options = request_for(model["name"])
        # This output is each instance's number, so it also holds their order.
        mask = server.segment(photo.read_bytes(), model["name"], format="png", **options).content
        (folder / f"masks/{model['name']}.png").write_bytes(mask)
        names[model["name"]] = [item["name"] for item in model["classes"]]
    server.stop()
    (folder / "classes.json").write_text(json.dumps(names) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]).absolute())
