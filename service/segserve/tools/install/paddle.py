"""Paddle exports to ONNX. The converter is another process, and is never run while serving."""

import os
import re
import shutil
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from segserve.errors import ModelError, SetupError
from segserve.runtime.graph import lookup, repair
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.trials import Trials
from segserve.tools.install import paddle_check, paddle_process, paddle_program

_INSTALL = "in segserve's checkout run pip install -e '.[paddle]'"
_DOWNGRADE = (
    "export it as .pdmodel with Paddle 2.6, pip install paddle2onnx==1.1.0 six in another "
    "environment, and put that first on PATH"
)
_COPY_AGAIN = "copy the program and its weights again in full, from one export"
_MISSING_WEIGHT = re.compile("Input .* is undefined|is not a graph input")


@dataclass(frozen=True)
class Converter:
    """An installed paddle2onnx."""

    path: Path
    second: bool
    """Whether it is version 2, which works on Paddle 3's format."""
    python: Path | None
    """A Python that has Paddle."""


def convert(program: Path, target: Path, trials: Trials) -> None:
    """`program` is a .pdmodel or Paddle 3's .json, with its .pdiparams beside it."""
    program, target = program.absolute(), target.absolute()
    with TemporaryDirectory(prefix=".paddle-", dir=target.parent) as folder:
        scratch = Path(folder)
        converter = _find_converter(scratch)
        if program.suffix == ".json" and not converter.second:
            raise SetupError(
                f"{program.name} is Paddle 3's format, which {converter.path} is too old to read; "
                f"{_upgrade(converter)}"
            )
        model = _to_onnx(converter, program, target, scratch)
        if fault := paddle_check.find_fault(program, model, converter.python, scratch, trials):
            fix = _fix(converter, program, fault.cause)
            if fault.right_at:
                fix = f"it is right at {fault.right_at}, so {lookup.REEXPORT_FIXED}"
            raise ModelError(f"paddle2onnx converted {program.name} wrongly ({fault.cause}); {fix}")


def _find_converter(scratch: Path) -> Converter:
    places = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
    if not (found := shutil.which("paddle2onnx", path=places)):
        raise SetupError(
            f"this is a Paddle export, and converting it needs paddle2onnx; {_INSTALL}, or put the "
            "paddle2onnx of another environment on PATH"
        )
    path = Path(found).absolute()
    usage = paddle_process.run(scratch, path, "--help")
    if usage.code:
        raise SetupError(f"{path} does not start ({usage.cause}); remove it, and {_INSTALL}")
    python = paddle_process.python_with_paddle(path, scratch)
    return Converter(path, "optimize_tool" in usage.printed, python)


def _to_onnx(converter: Converter, program: Path, target: Path, scratch: Path) -> Graph:
    copy = _edited_copy(converter, program, scratch)
    outcome = paddle_process.run(
        scratch,
        converter.path,
        f"--model_dir={scratch}",
        f"--model_filename={copy.name}",
        f"--params_filename={copy.stem}.pdiparams",
        f"--opset_version={lookup.OPSET}",
        f"--save_file={target}",
        # Version 2's optimiser would pip-install a package while it runs.
        *(["--optimize_tool=None"] if converter.second else []),
    )
    # paddle2onnx can exit with 0 and leave nothing, an empty file or a graph that cannot run.
    if outcome.code or not target.exists() or not target.stat().st_size:
        raise ModelError(
            f"paddle2onnx could not convert {program.name} ({outcome.cause}); "
            f"{_fix(converter, program, outcome.cause)}"
        )
    model = repair.mend(target)
    lookup.refuse_known_faults(model)
    return model


def _edited_copy(converter: Converter, program: Path, scratch: Path) -> Path:
    """The program that the converter is given, in `scratch` with its weights."""
    copy, content = scratch / f"model{program.suffix}", paddle_program.convertible(program)
    if converter.second and converter.python and program.suffix == ".pdmodel":
        # Version 2 would translate it by itself, into a form that needs edits too.
        copy = copy.with_suffix(".json")
        outcome = paddle_process.run_in_paddle(
            converter.python, scratch, "translate", program, copy.with_suffix("")
        )
        if outcome.code:
            raise ModelError(
                f"Paddle cannot read {program.name} and its weights ({outcome.cause}); {_COPY_AGAIN}"
            )
        content = paddle_program.convertible(copy)
    else:
        shutil.copyfile(program.with_suffix(".pdiparams"), copy.with_suffix(".pdiparams"))
    copy.write_bytes(content)
    return copy


def _upgrade(converter: Converter) -> str:
    return f"use paddle2onnx 2: {_INSTALL}, and keep the older {converter.path} off PATH"


def _fix(converter: Converter, program: Path, cause: str) -> str:
    """Version 2 does not name the operators that it lacks, so the known ones are looked for."""
    operators = paddle_program.operators(program)
    if _MISSING_WEIGHT.search(cause):
        return f"{program.stem}.pdiparams lacks a weight; {_COPY_AGAIN}"
    if "unpool" in operators:
        return (
            "no paddle2onnx converts unpool, which ENet and SegNet use; choose an architecture "
            "without it, such as PP-LiteSeg"
        )
    if not converter.second:
        return _upgrade(converter)
    if "quantize_linear" in operators:
        return f"version 2 cannot convert a quantised model; {_DOWNGRADE}"
    if "static input shape" in cause or "uniform" in operators:
        return lookup.REEXPORT_FIXED
    return f"version 1 has rules of its own, which may suit this network; {_DOWNGRADE}"
