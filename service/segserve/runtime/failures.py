"""The one place where an error of onnxruntime's becomes a plain cause, and a fix where it has one.

What a request or a load could do about its size or its memory is for the caller to add.
"""

import re

import onnxruntime as ort

from segserve.errors import ModelError, OverLimit, is_out_of_memory, printable

_NEWER = "or install a newer onnxruntime"
_STANDARD_ONLY = "export the model again with standard ONNX operators only"
# Each row has what onnxruntime says, the cause, and the fix.
_FAULTS_OF_FILES = (
    (
        r"No Op registered for (\S+) with domain_version of (\d+)",
        "it has the operator {0}, which onnxruntime does not know at opset {1}",
        f"{_STANDARD_ONLY}, {_NEWER}",
    ),
    (
        r"(\S+)\(-?\d+\) is not a registered function/op",
        "it has the custom operator {0}, which onnxruntime does not know",
        _STANDARD_ONLY,
    ),
    (
        r"No opset import for domain '(.*?)'",
        "it has a custom operator of {0}, which onnxruntime does not know",
        _STANDARD_ONLY,
    ),
    (
        r"Opset (\d+) is under development.* till opset (\d+)",
        "it has opset {0}, and onnxruntime {version} reads up to {1}",
        "export it again with opset {1} or lower, " + _NEWER,
    ),
    (
        r"Unsupported model IR version: (\d+), max supported IR version: (\d+)",
        "it has IR version {0}, and onnxruntime {version} reads up to {1}",
        "save it again with ir_version {1} or lower, " + _NEWER,
    ),
    (
        r"Could not find an implementation for (\w+)\((\d+)\)",
        "onnxruntime cannot compute version {1} of its operator {0} on the types that it is given",
        "export the model again in float32, with opset 13 or later",
    ),
    (
        r"raw_data size|buffer size mismatch|pre-allocated? size does not match",
        "one of its weights has another length than its shape says",
        "copy or export it again, with any weight files that belong to it",
    ),
)
_FAULTS_OF_SIZES = (
    (r"broadcast an axis .* (\d+) by (\d+)", "gets tensors whose sides differ, {0} and {1}"),
    (r"mismatched dimensions of (\d+) and (\d+)", "gets tensors whose sides differ, {0} and {1}"),
    (r"Input shape:\{(.*?)\}, requested shape:\{(.*?)\}", "cannot make the shape [{1}] of [{0}]"),
    (r"dimension mismatch|Incompatible dimensions", "gets tensors whose shapes do not match"),
    (r"Invalid input shape: \{(.*?)\}", "gets an input of [{0}], which is smaller than its kernel"),
    (r"Integer overflow", "would make a tensor that is too large to address"),
)
_NODE = re.compile(r"while running (\w+) node|Op \((\w+)\) \[\w+\]")
_INTERNALS = (
    r"^.*\[ONNXRuntimeError\] : \d+ : \w+ : ",
    r"^.*(Status Message:|\[OpenVINO-EP\]|\[(Shape|Type)InferenceError\]|\) , Error) ",
    r"Check '.*?' failed at \S+ ",
    # A source file and a line come with a function's whole signature, or only with its name.
    r"\S*[/\\]\S+\.(cc|cpp|h|cu):\d+ [^(]*\(.*?\)(::<lambda.*?>| const)? ",
    r"\S+\.(cc|cpp|h|cu):\d+ [\w:]+ ",
    r"\[with .*?\] | ; (hostname|file|line)=\S*",
    r"^.* was false\. (?=\S)",
    r"^(Exception during initialization|Fatal error): ",
)


class RunError(ModelError):
    """A run failed. The message is only the cause, so the caller adds the fix."""


class OpenError(ModelError):
    """A session could not be opened, for a cause that has no fix of its own."""


class ShapeError(OpenError):
    """A session could not be opened, since the graph cannot take the size at which it is fixed."""


def cause(error: Exception) -> str:
    """What went wrong, on one line, without source paths, status codes or C++ signatures."""
    text = " ".join(str(error).split())
    node = _NODE.search(text)
    subject = f"its {node[1] or node[2]} node" if node else ""
    for pattern, plain in _FAULTS_OF_SIZES:
        found = re.search(pattern, text)
        if found and subject:
            return f"{subject} {plain.format(*found.groups())}"
    for pattern in _INTERNALS:
        text = re.sub(pattern, "", text)
    text = printable(text[:400].rstrip(". "))
    return f"{subject} fails: {text}" if subject else text


def of_opening(error: Exception, provider: str) -> ModelError | OverLimit:
    if is_out_of_memory(error):
        return OverLimit("memory_limit", f"{provider} ran out of memory while it opened the graph")
    text = " ".join(str(error).split())
    for pattern, plain, fix in _FAULTS_OF_FILES:
        found = re.search(pattern, text)
        if found:
            names = [printable(name[:80]) for name in found.groups()]
            message = f"{plain}; {fix}".format(*names, version=ort.__version__)
            return ModelError(f"the graph cannot be opened, since {message}")
    kind = ShapeError if "ShapeInferenceError" in text else OpenError
    return kind(f"onnxruntime cannot load the graph on {provider}: {cause(error)}")


def of_run(error: Exception) -> RunError | OverLimit:
    if is_out_of_memory(error):
        return OverLimit("memory_limit", "the system ran out of memory while the network ran")
    return RunError(cause(error))
