"""A stand-in for Huawei's libraries, under which the real onnxruntime-cann wheel loads and serves.

It tests segserve and onnxruntime. It shows nothing of what Huawei's compiler or an NPU does.
"""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

HERE = Path(__file__).parent


def build(folder):
    """The three libraries that the wheel links to. The first has every symbol."""
    sources = {"ascendcl": HERE / "ascendcl.cc", "acl_op_compiler": "-", "fmk_onnx_parser": "-"}
    for name, source in sources.items():
        flags = ["-std=c++17", "-Wall", "-shared", "-fPIC", "-x", "c++"]
        subprocess.run(
            ["g++", *flags, source, "-o", folder / f"lib{name}.so"], input="", check=True
        )
    return folder


class Npu:
    """Steers and watches the stand-in. Its steps are start, parse, build and execute."""

    def __init__(self, libraries, folder):
        self._folder = folder
        (folder / "events").touch()
        self.env = {
            "SEGSERVE_PROVIDER": "cann",
            "ASCEND_STAND_IN": str(folder),
            "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", libraries),
            "PYTHONPATH": _before("PYTHONPATH", HERE),
        }

    def events(self, step):
        lines = (self._folder / "events").read_text().split("\n")[:-1]
        return [event for event in map(json.loads, lines) if event["step"] == step]

    def compiled(self):
        """The (width, height) of each compile's first input."""
        return [tuple(event["shapes"][0][:1:-1]) for event in self.events("build")]

    def holding(self, step):
        """The step does not return until the block ends."""
        return self._with_file(f"hold-{step}")

    def breaking(self, step):
        return self._with_file(f"break-{step}")

    def lacking(self, operator):
        return self._with_file(f"lack-{operator}")

    @contextmanager
    def _with_file(self, name):
        (self._folder / name).touch()
        try:
            yield
        finally:
            (self._folder / name).unlink()


def _before(variable, folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))
