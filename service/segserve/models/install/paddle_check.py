"""Running a Paddle model beside its conversion, since a converter can be wrong and not say so."""

import logging
from pathlib import Path

import numpy as np

from segserve.errors import ModelError
from segserve.geometry import Size
from segserve.imaging.arrays import Array
from segserve.imaging.preprocess.preprocessor import Affine
from segserve.imaging.preprocess.transforms import Normalize
from segserve.models.install import paddle_process
from segserve.runtime import session
from segserve.runtime.graph import edit
from segserve.runtime.graph.edit import Graph
from segserve.runtime.graph.tail import ends_in
from segserve.runtime.input_spec import possible_inputs

log = logging.getLogger(__name__)
# Nearly every network takes the first size. Mistakes in rounding show only at the second.
_SIZES = (Size(384, 256), Size(333, 251))
_MOST_GAP, _LEAST_AGREEMENT = 1e-3, 0.998


def disagreement(program: Path, model: Graph, python: Path, scratch: Path) -> str | None:
    """How the conversion differs from the Paddle model, if it does."""
    spec = possible_inputs(model)[0]
    normalize = Affine.of((Normalize(),), spec.channels)
    files = {size: scratch / f"{size}.npy" for size in map(spec.fitted, _SIZES)}
    for size, file in files.items():
        np.save(file, spec.tensor(spec.test_image(size), normalize))
    outcome = paddle_process.run_in_paddle(python, scratch, "predict", program, *files.values())
    files = {size: file for size, file in files.items() if file.with_suffix(".npz").exists()}
    if not files:
        log.warning(
            "could not compare the conversion with the Paddle model, which Paddle failed to run (%s)",
            outcome.cause,
        )
        return None

    # Scores are compared where possible, since a test image may get one label everywhere.
    tensors = {"output": model.graph.output[0].name}
    if argmax := ends_in(model.graph, tensors["output"], "ArgMax"):
        tensors["scores"] = argmax.input[0]
    run = session.trial(edit.ending_at(model, tensors.values()))
    for size, file in files.items():
        try:
            ours = dict(zip(tensors, run({spec.name: np.load(file)}), strict=True))
        except ModelError as error:
            return f"at {size} Paddle runs, but the conversion fails: {error}"
        with np.load(file.with_suffix(".npz")) as theirs:
            name = "scores" if "scores" in ours and "scores" in theirs else "output"
            if difference := _difference(ours[name], theirs[name]):
                return f"at {size} {difference}"
    log.info("the conversion agrees with the Paddle model at %s", " and ".join(map(str, files)))
    return None


def _difference(ours: Array, theirs: Array) -> str | None:
    if ours.shape != theirs.shape:
        return f"its result has the shape {list(ours.shape)}, and Paddle's {list(theirs.shape)}"
    if theirs.dtype.kind != "f":
        share = np.mean(ours == theirs)
        return None if share >= _LEAST_AGREEMENT else f"only {share:.1%} of labels are Paddle's"
    gap, largest = float(np.abs(ours - theirs).max()), float(np.abs(theirs).max())
    log.warning("GAP %.2g", gap / largest)
    if gap <= _MOST_GAP * largest:
        return None
    return f"its scores differ by up to {gap:.3g} from Paddle's, which reach {largest:.3g}"
