"""Which libraries each way into segserve may import, since each one delays every start."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import segserve
from parts import PORTRAIT
from segserve.cli import _COMMANDS
from segserve.formats.annotations import TOOL_NAMES
from segserve.formats.annotations.labelling_tools import TOOLS
from segserve.system.built_in import SAMPLE_PHOTO

# Whatever opens a model needs these.
CORE = {"numpy", "cv2", "PIL", "pydantic", "yaml", "psutil", "onnx", "onnxruntime"}
# These serve one command, one output or one kind of file.
WEB = {"fastapi", "starlette", "uvicorn", "prometheus_client"}
SPECIAL = WEB | {
    "PIL.AvifImagePlugin",
    "PIL.PdfImagePlugin",
    "av",
    "httpx2",
    "huggingface_hub",
    "opentelemetry.sdk",
    "pillow_heif",
    "pycocotools",
    "pyproj",
    "rasterio",
    "segserve.tools",
    "shapely",
    "ssl",
    "torch",
}
ON_STARTING = {
    "serve": set(),
    "segment": set(),
    "eval": {"segserve.tools", "pillow_heif"},
    "add": {"segserve.tools", "ssl"},
    "inspect": {"segserve.tools"},
    "check": {"segserve.tools", "pillow_heif"},
    "export": {"segserve.tools", "ssl"},
    "quantize": {"segserve.tools"},
    "aipp": {"segserve.tools"},
}
COMMAND = "import segserve.__main__"


def imported(program, *arguments):
    """Those of the libraries above that a new process holds as it ends."""
    watching = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {program}"
    command = [sys.executable, "-c", watching, *arguments]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode == 0, ended.stderr
    modules = set(ended.stdout.splitlines()[-1].split())
    assert "segserve" in modules
    return modules & (CORE | SPECIAL)


def test_package_and_its_error_import_no_library():
    assert imported("from segserve import SegserveError") == set()


@pytest.mark.parametrize("flag", ["--help", "--version"])
def test_help_and_version_import_no_library(flag):
    assert imported(COMMAND, flag) == set()


@pytest.mark.parametrize("command", _COMMANDS)
def test_command_starts_with_only_its_own_libraries(command):
    assert imported(COMMAND, command, "--help") - CORE <= ON_STARTING[command]


def test_mask_of_a_jpeg_needs_only_the_core(tmp_path):
    assert imported(COMMAND, "segment", SAMPLE_PHOTO, "--model", PORTRAIT, "-o", tmp_path) == CORE


def test_python_call_imports_shapely_for_polygons_and_nothing_else():
    call = "import segserve; segserve.load('portrait').segment(sys.argv[1], output='polygons')"
    assert imported(call, SAMPLE_PHOTO) == CORE | {"shapely"}


def test_package_lists_its_names_and_has_no_others():
    assert set(segserve.__all__) <= set(dir(segserve))
    assert not hasattr(segserve, "Load")


def test_flag_offers_every_labelling_tool():
    assert tuple(TOOLS) == TOOL_NAMES


def test_no_modules_import_each_other():
    """A cycle works only when it is entered at the right module, and commands enter at many."""
    root = Path(segserve.__file__).parents[1]
    files = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in root.glob("segserve/**/*.py")
    }
    order = TopologicalSorter()
    for module, path in files.items():
        for statement in ast.parse(path.read_bytes()).body:
            if isinstance(statement, ast.ImportFrom) and statement.module in files:
                for alias in statement.names:
                    submodule = f"{statement.module}.{alias.name}"
                    order.add(module, submodule if submodule in files else statement.module)
    assert "segserve.library" in order.static_order()
