"""Converts a Paddle export to ONNX in a child process, and checks the result against Paddle."""

import ctypes
import logging
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from segserve.errors import ModelError, SetupError
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.imaging.preprocess.transforms import Normalize
from segserve.predictors.semantic.graph.tail import ends_in
from segserve.runtime.graph import lookup, repair
from segserve.runtime.graph.editor import ending_at
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.graph.verify import Tolerance, require_same
from segserve.runtime.input_spec import InputSpec, possible_inputs
from segserve.runtime.trials import Trials
from segserve.tools.install import paddle_program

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
    is_version_2: bool
    """Version 2 works on Paddle 3's format."""
    python: Path | None
    """A Python that has Paddle."""


def convert(program: Path, target: Path, trials: Trials) -> None:
    """`program` is a .pdmodel or Paddle 3's .json, with its .pdiparams beside it."""
    program, target = program.absolute(), target.absolute()
    with TemporaryDirectory(prefix=".paddle-", dir=target.parent) as folder:
        scratch = Path(folder)
        converter = _find_converter(scratch)
        if program.suffix == ".json" and not converter.is_version_2:
            raise SetupError(
                f"{program.name} is Paddle 3's format, which {converter.path} is too old to read; "
                f"{_upgrade(converter)}"
            )
        model = _to_onnx(converter, program, target, scratch)
        mismatch = _find_mismatch(program, model, converter.python, scratch, trials)
        if mismatch:
            fix = _fix(converter, program, mismatch.cause)
            if mismatch.right_at:
                fix = f"it is right at {mismatch.right_at}, so {lookup.REEXPORT_FIXED}"
            raise ModelError(
                f"paddle2onnx converted {program.name} wrongly ({mismatch.cause}); {fix}"
            )


def _find_converter(scratch: Path) -> Converter:
    places = os.pathsep.join([os.environ.get("PATH", ""), sysconfig.get_path("scripts")])
    found = shutil.which("paddle2onnx", path=places)
    if not found:
        raise SetupError(
            f"this is a Paddle export, and converting it needs paddle2onnx; {_INSTALL}, or put the "
            "paddle2onnx of another environment on PATH"
        )
    path = Path(found).absolute()
    usage = _run_child(scratch, path, "--help")
    if usage.code:
        raise SetupError(f"{path} does not start ({usage.cause}); remove it, and {_INSTALL}")
    python = _python_with_paddle(path, scratch)
    return Converter(path, "optimize_tool" in usage.printed, python)


def _to_onnx(converter: Converter, program: Path, target: Path, scratch: Path) -> Graph:
    copy = _edited_copy(converter, program, scratch)
    ended = _run_child(
        scratch,
        converter.path,
        f"--model_dir={scratch}",
        f"--model_filename={copy.name}",
        f"--params_filename={copy.stem}.pdiparams",
        f"--opset_version={lookup.OPSET}",
        f"--save_file={target}",
        # Version 2's optimiser would pip-install a package while it runs.
        *(["--optimize_tool=None"] if converter.is_version_2 else []),
    )
    # paddle2onnx can exit with 0 and leave nothing, an empty file or a graph that cannot run.
    if ended.code or not target.exists() or not target.stat().st_size:
        raise ModelError(
            f"paddle2onnx could not convert {program.name} ({ended.cause}); "
            f"{_fix(converter, program, ended.cause)}"
        )
    model = repair.mend(target)
    lookup.refuse_known_faults(model)
    return model


def _edited_copy(converter: Converter, program: Path, scratch: Path) -> Path:
    """The program that the converter is given, in `scratch` with its weights."""
    copy = scratch / f"model{program.suffix}"
    content = paddle_program.convertible(program)
    if converter.is_version_2 and converter.python and program.suffix == ".pdmodel":
        # Version 2 would translate it by itself, into a form that needs edits too.
        copy = copy.with_suffix(".json")
        ended = _run_in_paddle(
            converter.python, scratch, "translate", program, copy.with_suffix("")
        )
        if ended.code:
            raise ModelError(
                f"Paddle cannot read {program.name} and its weights ({ended.cause}); {_COPY_AGAIN}"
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
    if not converter.is_version_2:
        return _upgrade(converter)
    if "quantize_linear" in operators:
        return f"version 2 cannot convert a quantised model; {_DOWNGRADE}"
    if "static input shape" in cause or "uniform" in operators:
        return lookup.REEXPORT_FIXED
    return f"version 1 has rules of its own, which may suit this network; {_DOWNGRADE}"


log = logging.getLogger(__name__)
# Nearly every network takes the first size, and mistakes in rounding show only at the second.
_SIZES = (Size(384, 256), Size(333, 251))
_TRAINING_SIZES = (Size(512, 512), Size(1024, 512))
# A right conversion that holds one of these still cannot repeat Paddle's numbers.
_INEXACT = {
    "QuantizeLinear": "is quantised",
    "RandomUniform": "draws random numbers",
    "RandomUniformLike": "draws random numbers",
    "RandomNormal": "draws random numbers",
    "RandomNormalLike": "draws random numbers",
}


@dataclass(frozen=True)
class _Mismatch:
    """What is wrong with a conversion."""

    cause: str
    right_at: Size | None = None
    """An input size at which it does agree with Paddle."""


def _find_mismatch(
    program: Path, model: Graph, python: Path | None, scratch: Path, trials: Trials
) -> _Mismatch | None:
    """`python` is one that has Paddle. Whatever cannot be compared gets a warning."""
    spec = possible_inputs(model)[0]
    # Scores are compared where possible, since a test image may get one label everywhere.
    tensors = {"output": model.graph.output[0].name}
    argmax = ends_in(model.graph, tensors["output"], "ArgMax")
    if argmax:
        tensors["scores"] = argmax.input[0]
    inputs, failure = _predict(program, spec, python, scratch) if python else ({}, "")
    try:
        run = trials.open(ending_at(model, tensors.values()))
    except ModelError as error:
        if failure:
            raise _unrunnable(program, failure) from None
        return _Mismatch(str(error).rsplit("; ", 1)[0])  # Its advice is for other people's graphs.
    if not inputs:
        why = f"Paddle cannot run it ({failure})" if python else "Paddle is not installed"
        log.warning("could not compare the conversion with the Paddle model, since %s", why)
        return None

    inexact = [_INEXACT[node.op_type] for node in model.graph.node if node.op_type in _INEXACT]
    agreed: list[Size] = []
    crashes = []
    for size, file in inputs.items():
        try:
            ours = dict(zip(tensors, run({spec.name: np.load(file)}), strict=True))
        except ModelError as error:  # A size that fails aloud gives nobody a wrong mask.
            crashes.append(_Mismatch(f"at {size} Paddle runs, but the conversion fails: {error}"))
            continue
        with np.load(file.with_suffix(".npz")) as theirs:
            name = "scores" if "scores" in ours and "scores" in theirs else "output"
            difference = _difference(ours[name], theirs[name])
        if not difference:
            agreed.append(size)
        elif inexact:
            log.warning(
                "could not compare the conversion with the Paddle model exactly, since it %s: at "
                "%s %s; check its masks with segserve eval", inexact[0], size, difference,
            )  # fmt: skip
            return None
        else:
            return _Mismatch(f"at {size} {difference}", agreed[0] if agreed else None)
    if not agreed:
        return crashes[0]
    log.info("the conversion agrees with the Paddle model at %s", " and ".join(map(str, agreed)))
    return None


def _predict(
    program: Path, spec: InputSpec, python: Path, scratch: Path
) -> tuple[dict[Size, Path], str]:
    """The inputs that Paddle ran, each with its result beside it, or else why it ran none."""
    normalize = Affine.of((Normalize(),), spec.channels)
    causes = []
    attempts = [_SIZES] if all(spec.fixed) else [_SIZES, _TRAINING_SIZES]
    for sizes in attempts:
        files = {size: scratch / f"{size}.npy" for size in map(spec.fitted, sizes)}
        for size, file in files.items():
            np.save(file, spec.tensor(spec.test_image(size), normalize))
        ended = _run_in_paddle(python, scratch, "predict", program, *files.values())
        ran = {size: file for size, file in files.items() if file.with_suffix(".npz").exists()}
        if ran:
            return ran, ""
        causes.append(ended.cause)
    return {}, causes[0]


def _unrunnable(program: Path, cause: str) -> ModelError:
    return ModelError(
        f"Paddle itself cannot run {program.name} ({cause}); copy the export again in full, or "
        "mend the network so that its export runs in PaddleSeg's deploy/python/infer.py"
    )


def _difference(ours: Array, theirs: Array) -> str | None:
    # A NaN on both sides is a fault of the weights, which loading the model reports.
    ours, theirs = np.nan_to_num(ours, copy=False), np.nan_to_num(theirs, copy=False)
    try:
        require_same(ours, theirs, Tolerance(absolute=0), whose="Paddle's")
    except ModelError as error:
        return str(error)
    return None


_SET_PARENT_DEATH_SIGNAL = 1
_HAS_PADDLE = "import importlib.util as u, sys; sys.exit(not u.find_spec('paddle'))"
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_LOG_TAG = re.compile(r"^[\d-]+ [\d:]+ |\[(ERROR|Paddle2ONNX)\]|\(at \S+\)")
_COMPLAINT = re.compile(r"\[ERROR\]|(?<!Fatal)Error: |Exception: |not supported yet")


@dataclass(frozen=True)
class _Exit:
    """A child's exit code, and all that it printed."""

    code: int
    printed: str

    @property
    def cause(self) -> str:
        """Its first complaints, on one plain line."""
        complaints = filter(_COMPLAINT.search, self.printed.splitlines())
        plain = (" ".join(_LOG_TAG.sub("", line).split()) for line in complaints)
        text = " ".join(list(dict.fromkeys(plain))[:2])[:400].rstrip(". ,")
        if self.code < 0 and not text:
            return f"it was ended by the signal {signal.strsignal(-self.code)}"
        return text or f"it gave no reason, and exited with {self.code}"


def _run_child(scratch: Path, *command: str | Path) -> _Exit:
    """Temporary files and core dumps land in `scratch`, which the caller removes."""
    die_with_us = None
    if sys.platform == "linux":  # Even a SIGKILL of this process then takes the child along.
        die_with_us = partial(ctypes.CDLL(None).prctl, _SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    done = subprocess.run(
        command,
        cwd=scratch,
        env=os.environ | {"TMPDIR": str(scratch)},
        preexec_fn=die_with_us,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    return _Exit(done.returncode, _COLOUR.sub("", done.stdout))


def _python_with_paddle(converter: Path, scratch: Path) -> Path | None:
    """The converter's Python if it has Paddle, else our own if that has."""
    with converter.open("rb") as file:
        first_line = os.fsdecode(file.readline(4096)).strip()
    pythons = [Path(first_line[2:])] if re.fullmatch(r"#!/\S*/python[\d.]*", first_line) else []
    beside = converter.resolve().with_stem("python")  # On Windows, both end in .exe.
    pythons += [beside, Path(sys.executable)]
    for python in dict.fromkeys(pythons):
        if shutil.which(python) and _run_child(scratch, python, "-c", _HAS_PADDLE).code == 0:
            return python
    return None


def _run_in_paddle(python: Path, scratch: Path, *arguments: str | Path) -> _Exit:
    """Run a command of paddle_child.py."""
    # It runs from a copy, since the paddle.py beside the original would hide Paddle's own module.
    script = shutil.copy(Path(__file__).with_name("paddle_child.py"), scratch)
    return _run_child(scratch, python, script, *arguments)
