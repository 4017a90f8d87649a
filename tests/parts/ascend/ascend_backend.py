"""The stand-in's compiler and device: a "compiled" graph is a CPU session for one input shape.

ascendcl.cc imports this into the process under test. Files in the folder ASCEND_STAND_IN steer it,
and it reports there what it was asked to do; see `Npu`.
"""

import ctypes
import json
import os
import sys
import time
from ctypes import CFUNCTYPE, POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from itertools import count as numbers
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

FOLDER = Path(os.environ["ASCEND_STAND_IN"])
GRAPHS, MODELS, NUMBERS = {}, {}, numbers()


class Tensor(ctypes.Structure):
    """The size and shape of an input or output."""

    _fields_ = (("bytes", c_size_t), ("rank", c_size_t), ("dims", c_int64 * 8))


def callback(*types):
    """An exception becomes -1, since ctypes would return an arbitrary number."""

    def wrap(function):
        def guarded(*arguments):
            try:
                return function(*arguments) or 0
            except Exception as error:
                print(f"stand-in: {function.__name__} failed: {error}", file=sys.stderr)
                return -1

        return CFUNCTYPE(c_int, *types)(guarded)

    return wrap


def step(name, **details):
    """Report a step, wait while the test holds it, and fail if the test has broken it."""
    with (FOLDER / "events").open("a") as events:
        events.write(json.dumps({"step": name, **details}) + "\n")
    while (FOLDER / f"hold-{name}").exists():
        time.sleep(0.005)
    if (FOLDER / f"break-{name}").exists():
        raise RuntimeError("the test has broken it")


def options_in(lines):
    return dict(line.split("=", 1) for line in lines.decode().splitlines())


@callback(c_char_p)
def start(options):
    step("start", **options_in(options))


@callback(c_void_p, c_size_t)
def parse(address, size):
    model = onnx.load_from_string(ctypes.string_at(address, size))
    operators = {node.op_type for node in model.graph.node}
    step("parse", operators=sorted(operators))
    if any(node.domain for node in model.graph.node):
        raise RuntimeError("the graph has operators that are not ONNX's")
    if refused := [name for name in operators if (FOLDER / f"lack-{name}").exists()]:
        raise RuntimeError(f"there is no {refused[0]}")
    GRAPHS[number := next(NUMBERS)] = model
    return number


@callback(c_int, c_char_p)
def build(graph, options):
    model, parts = GRAPHS.pop(graph), options_in(options)["input_shape"].split(";")
    shapes = {name: json.loads(f"[{dims}]") for name, dims in (p.rsplit(":", 1) for p in parts)}
    step("build", shapes=list(shapes.values()))
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    feed = {
        name: np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(types[name]))
        for name, shape in shapes.items()
    }
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    settings.enable_cpu_mem_arena = False
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), settings, ["CPUExecutionProvider"]
    )
    MODELS[number := next(NUMBERS)] = session, feed, session.run(None, feed)
    return number


def examples(model, output):
    _, feed, outputs = MODELS[model]
    return outputs if output else list(feed.values())


@callback(c_int, c_bool)
def count(model, output):
    return len(examples(model, output))


@callback(c_int, c_bool, c_size_t, POINTER(Tensor))
def describe(model, output, index, tensor):
    array = examples(model, output)[index]
    tensor[0] = Tensor(array.nbytes, array.ndim, array.shape)


@callback(c_int, c_int, POINTER(c_void_p), POINTER(c_void_p))
def execute(model, device, inputs, outputs):
    step("execute", device=device)
    session, blanks, expected = MODELS[model]
    feed = {
        name: np.ndarray(blank.shape, blank.dtype, ctypes.string_at(inputs[index], blank.nbytes))
        for index, (name, blank) in enumerate(blanks.items())
    }
    for index, result in enumerate(session.run(None, feed)):
        if result.shape != expected[index].shape:
            raise RuntimeError("an output's shape depends on the values of the inputs")
        if result.dtype == np.uint8 and (FOLDER / "break-labels").exists():
            result = np.zeros_like(result)
        ctypes.memmove(outputs[index], result.tobytes(), result.nbytes)


BACKEND = (start, parse, build, count, describe, execute)
ctypes.CDLL("libascendcl.so").standInSetBackend(
    (c_void_p * len(BACKEND))(*(ctypes.cast(function, c_void_p) for function in BACKEND))
)
