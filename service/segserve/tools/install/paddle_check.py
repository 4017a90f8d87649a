"""Running a Paddle model beside its conversion, since a converter can be wrong and not say so."""

import logging
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from segserve.errors import ModelError
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.imaging.preprocess.transforms import Normalize
from segserve.predictors.semantic.graph.tail import ends_in
from segserve.runtime.graph.editor import ending_at
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.graph.verify import Tolerance, require_same
from segserve.runtime.input_spec import InputSpec, possible_inputs
from segserve.runtime.trials import Trials
from segserve.tools.install import paddle_process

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
class Fault:
    """What is wrong with a conversion."""

    cause: str
    right_at: Size | None = None
    """An input size at which it does agree with Paddle."""


def find_fault(
    program: Path, model: Graph, python: Path | None, scratch: Path, trials: Trials
) -> Fault | None:
    """`python` is one that has Paddle. Whatever cannot be compared gets a warning."""
    spec = possible_inputs(model)[0]
    # Scores are compared where possible, since a test image may get one label everywhere.
    tensors = {"output": model.graph.output[0].name}
    if argmax := ends_in(model.graph, tensors["output"], "ArgMax"):
        tensors["scores"] = argmax.input[0]
    inputs, failure = _predict(program, spec, python, scratch) if python else ({}, "")
    try:
        run = trials.open(ending_at(model, tensors.values()))
    except ModelError as error:
        if failure:
            raise _unrunnable(program, failure) from None
        return Fault(str(error).rsplit("; ", 1)[0])  # Its advice is for other people's graphs.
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
            crashes.append(Fault(f"at {size} Paddle runs, but the conversion fails: {error}"))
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
            return Fault(f"at {size} {difference}", agreed[0] if agreed else None)
    if not agreed:
        return crashes[0]
    log.info("the conversion agrees with the Paddle model at %s", " and ".join(map(str, agreed)))
    return None


def _predict(
    program: Path, spec: InputSpec, python: Path, scratch: Path
) -> tuple[dict[Size, Path], str]:
    """The inputs that Paddle ran, each with its result beside it, or else why it ran none."""
    normalize, causes = Affine.of((Normalize(),), spec.channels), []
    for sizes in (_SIZES,) if all(spec.fixed) else (_SIZES, _TRAINING_SIZES):
        files = {size: scratch / f"{size}.npy" for size in map(spec.fitted, sizes)}
        for size, file in files.items():
            np.save(file, spec.tensor(spec.test_image(size), normalize))
        outcome = paddle_process.run_in_paddle(python, scratch, "predict", program, *files.values())
        if ran := {size: file for size, file in files.items() if file.with_suffix(".npz").exists()}:
            return ran, ""
        causes.append(outcome.cause)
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
