"""A client that openapi-python-client generates from our document, against a real server."""

import importlib
import io
import subprocess
import sys
from pathlib import Path

import pytest

from parts import ROOT
from parts.pictures import b64, decode, encode, flag

pytestmark = pytest.mark.tools
IMAGE, IDS = flag()


def test_python_client_gets_a_png_a_json_mask_and_polygons(server, tmp_path, monkeypatch):
    command = [
        Path(sys.executable).with_name("openapi-python-client"),
        "generate",
        "--fail-on-warning",
    ]
    command += [
        "--path",
        ROOT / "openapi/openapi.json",
        "--config",
        ROOT / "openapi/python-client.yaml",
    ]
    subprocess.run(command, cwd=tmp_path, check=True)
    monkeypatch.syspath_prepend(tmp_path / "segserve-client")
    package, models, types, segment, listing = (
        importlib.import_module(f"segserve_client{name}")
        for name in (
            "",
            ".models",
            ".types",
            ".api.segserve.segment_segment_post",
            ".api.segserve.list_models_models_get",
        )
    )
    client = package.Client(server.url, httpx_args={"trust_env": False})

    def file():
        return types.File(io.BytesIO(encode(IMAGE)), "a.png")

    for body in (file(), models.SegmentSegmentPostFilesBody(file())):
        assert (
            decode(segment.sync(client=client, body=body, model="rgb").payload.read()) == IDS
        ).all()
    body = models.SegmentSegmentPostJsonBody.from_dict(
        {"image": b64(encode(IMAGE)), "model": "rgb", "format": "json", "classes": ["green", 2]}
    )
    mask = segment.sync(client=client, body=body)
    assert isinstance(mask, models.Mask) and [c.pixels for c in mask.classes] == [
        (c == IDS).sum() for c in (1, 2)
    ]
    for output, shape in (("polygons", models.Polygons), ("regions", models.Regions)):
        asked = models.SegmentSegmentPostOutput(output)
        assert isinstance(
            segment.sync(client=client, body=file(), model="rgb", output=asked), shape
        )
    assert isinstance(segment.sync(client=client, body=file(), model="absent"), models.Problem)
    assert "rgb" in [model.name for model in listing.sync(client=client).models]
