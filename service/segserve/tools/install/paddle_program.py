"""Edits to a copy of a Paddle program, where paddle2onnx would refuse it or get it wrong."""

import json
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError

from segserve.errors import ModelError
from segserve.runtime.graph.repair import ADAPTIVE_STRIDE

_POOLS = ("pool2d", "max_pool2d_with_index")
# With SAME padding Paddle ignores their dilation, whereas paddle2onnx refuses it.
_CONVOLUTIONS = ("conv2d", "depthwise_conv2d")
# Paddle 3.3 writes these attributes as doubles, and paddle2onnx 2.1 reads only floats.
_WIDENED = ("scale", "negative_slope", "beta", "threshold", "eps", "epsilon", "pad_value")
_FLOAT_ATTRIBUTE = 1
# These are the few fields of a .pdmodel that get edited. Protobuf keeps the others as they are.
_MESSAGES = {
    "Program": [("blocks", 1, "repeated", "Block")],
    "Block": [("ops", 4, "repeated", "Op")],
    "Op": [("type", 3, "optional", "string"), ("attrs", 4, "repeated", "Attribute")],
    "Attribute": [
        ("name", 1, "optional", "string"),
        ("type", 2, "optional", "int32"),
        ("f", 4, "optional", "float"),
        ("s", 5, "optional", "bytes"),
        ("ints", 6, "repeated", "int32"),
        ("b", 10, "optional", "bool"),
    ],
}


def convertible(program: Path) -> bytes:
    """The content of a .pdmodel or a .json, edited. Its conversion needs `repair.mend`."""
    edited = _edited_json if program.suffix == ".json" else _edited_pdmodel
    try:
        return edited(program.read_bytes())
    except (DecodeError, ValueError, LookupError, TypeError):
        raise ModelError(
            f"{program.name} is cut short or is not a Paddle program; copy it again in full"
        ) from None


def operators(program: Path) -> set[str]:
    """The kinds of operator in a program that `convertible` has accepted."""
    content = program.read_bytes()
    if program.suffix == ".json":
        return {op["#"].partition(".")[2] for op in _computing_ops(json.loads(content))}
    return {op.type for op in _program_class().FromString(content).blocks[0].ops}


def _stand_in_strides(cells: list[int]) -> list[int] | None:
    """The strides for an adaptive pool to this size. A pool to 1x1 is converted well as it is."""
    if len(cells) != 2 or min(cells) < 1 or max(cells) == 1:
        return None
    return [ADAPTIVE_STRIDE + count for count in cells]


@cache
def _program_class() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="paddle_program.proto")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field, number, label, kind in fields:
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=field, number=number, label=f"LABEL_{label.upper()}", **typed)
    return message_factory.GetMessages([file])["Program"]


def _edited_pdmodel(content: bytes) -> bytes:
    program = _program_class().FromString(content)
    for op in program.blocks[0].ops:
        attributes = {attribute.name: attribute for attribute in op.attrs}
        if op.type == "relu6" and "threshold" not in attributes:
            # Newer Paddles leave this constant out, and paddle2onnx 1.1 aborts without it.
            op.attrs.add(name="threshold", type=_FLOAT_ATTRIBUTE, f=6)
        if op.type in _CONVOLUTIONS and "padding_algorithm" in attributes:
            dilations = attributes["dilations"].ints
            if attributes["padding_algorithm"].s == b"SAME":
                dilations[:] = [1] * len(dilations)
        adaptive = op.type in _POOLS and "adaptive" in attributes and attributes["adaptive"].b
        strides = _stand_in_strides(list(attributes["ksize"].ints)) if adaptive else None
        if strides:
            attributes["adaptive"].b = False
            attributes["strides"].ints[:] = strides
    return bytes(program.SerializeToString())


def _edited_json(content: bytes) -> bytes:
    """In this format "#" is a type, "A" attributes, "I" inputs, "O" outputs and "D" a value."""
    program = json.loads(content)
    constants = {}
    for op in _computing_ops(program):
        kind = op["#"].partition(".")[2]
        attributes = {attribute["N"]: attribute["AT"] for attribute in op["A"]}
        for name in attributes.keys() & _WIDENED:
            for number in _items(attributes[name]):
                number["#"] = number["#"].replace("a_f64", "a_f32")
        if kind in _CONVOLUTIONS and attributes["padding_algorithm"]["D"] == "SAME":
            for item in _items(attributes["dilations"]):
                item["D"] = 1
        if kind == "full_int_array":
            constants[op["O"][0]["%"]] = attributes["value"]
        if kind in _POOLS and attributes["adaptive"]["D"]:
            size = attributes.get("kernel_size") or constants.get(op["I"][1]["%"])
            strides = _stand_in_strides([item["D"] for item in _items(size)]) if size else None
            if strides:
                attributes["adaptive"]["D"] = False
                for item, stride in zip(_items(attributes["strides"]), strides, strict=True):
                    item["D"] = stride
    return json.dumps(program).encode()


def _computing_ops(program: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The operators of the main block, but not the weights, which have a shorter form."""
    return (op for op in program["program"]["regions"][0]["blocks"][0]["ops"] if op["#"] != "p")


def _items(attribute: dict[str, Any]) -> list[dict[str, Any]]:
    return list(attribute["D"]) if attribute["#"].endswith("a_array") else [attribute]
