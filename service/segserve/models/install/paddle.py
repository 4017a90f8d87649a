"""Paddle exports to ONNX. The converter is another process, and is never run while serving."""

import os
import shutil
import subprocess
import sysconfig
from pathlib import Path

from segserve.errors import ModelError, SetupError
from segserve.runtime.graph import edit, repair


def _converter() -> str:
    places = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
    if found := shutil.which("paddle2onnx", path=places):
        return found
    raise SetupError(
        "this is a Paddle export, and converting it needs paddle2onnx; in segserve's checkout run "
        "pip install -e '.[paddle]', or put the paddle2onnx of another environment on PATH"
    )


def convert(program: Path, target: Path) -> None:
    """`program` is a .pdmodel or Paddle 3's .json, with its .pdiparams beside it."""
    converter, target = _converter(), target.absolute()

    def call(*arguments: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [converter, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )

    # Version 2's optimiser would pip-install a package while it runs.
    second = "optimize_tool" in call("--help").stdout
    if program.suffix == ".json" and not second:
        raise SetupError(
            f"{program.name} is Paddle 3's format, which needs paddle2onnx 2; {converter} is older or broken"
        )
    done = call(
        f"--model_dir={program.parent.absolute()}",
        f"--model_filename={program.name}",
        f"--params_filename={program.stem}.pdiparams",
        f"--opset_version={edit.OPSET}",
        f"--save_file={target}",
        *(["--optimize_tool=None"] if second else []),
    )
    try:
        # paddle2onnx can exit with 0 and leave nothing, an empty file or a graph that cannot run.
        if done.returncode or not target.exists():
            lines = [line.strip() for line in done.stdout.splitlines() if line.strip()]
            errors = [line for line in lines if "error" in line.lower()]
            raise ModelError(" ".join((errors or lines)[:3])[:500] or "it wrote no file")
        model = repair.mend(target)
    except ModelError as error:
        raise ModelError(
            f"paddle2onnx could not convert {program.name} ({error}); {edit.REEXPORT_FIXED}"
        ) from None
    edit.refuse_known_faults(model)
