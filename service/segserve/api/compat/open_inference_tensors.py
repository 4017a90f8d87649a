"""The Open Inference Protocol's infer request and reply, in JSON and as binary tensors."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Literal, get_args

import numpy as np
from pydantic import BaseModel, Field

from segserve.api.compat import options
from segserve.api.http import bodies
from segserve.api.openapi import TINY_PNG
from segserve.errors import BadOption, Malformed, quoted
from segserve.formats import outputs, tensors
from segserve.formats.writer import Part, Writer, encoder, for_any_result, together
from segserve.imaging.arrays import id_type
from segserve.models.model import Model
from segserve.options import DECIDING, Options, Output
from segserve.pipeline.task import SegmentRequest
from segserve.results.semantic import SemanticResult
from segserve.results.spec import SemanticSpec, Spec
from segserve.work import Work

JSON_LENGTH = "Inference-Header-Content-Length"
EXAMPLE = {"inputs": [{"name": "image", "shape": [1], "datatype": "BYTES", "data": [TINY_PNG]}]}
Name = Literal["mask", "probabilities", "confidence"]
Json = dict[str, Any]
_TYPES = {"uint8": "UINT8", "uint16": "UINT16", "float32": "FP32"}
# Clients add these parameters unasked, as they do those that start with sequence_.
_NOT_OPTIONS = ("binary_data_output", "priority", "timeout", "content_type", "headers")


class InferInput(BaseModel):
    """The one input tensor, which holds an image file."""

    name: Literal["image"]
    shape: list[Literal[1]] = Field(min_length=1, max_length=2)
    datatype: Literal["BYTES"]
    parameters: Json | None = None
    data: tuple[str | tuple[str]] | None = Field(None, description="An image file, in base64.")


class InferOutput(BaseModel):
    """An output tensor that the client asks for."""

    name: Name
    parameters: Json | None = None


class InferRequest(BaseModel):
    """The JSON of an infer request."""

    id: str | None = Field(None, max_length=1024)
    parameters: Json | None = None
    inputs: tuple[InferInput]
    outputs: list[InferOutput] | None = None


def signature(model: Model) -> tuple[list[Json], list[Json]]:
    predictor = model.predictor
    count = len(model.classes)
    overlapping = predictor.multilabel
    ids = count
    if predictor.task != "semantic" and not predictor.has_background:
        ids += 1  # The pixels of no instance take an id of their own.
    shapes: dict[str, tuple[str, list[int]]] = {
        "mask": ("UINT8", [-1, -1, -1]) if overlapping else (_TYPES[id_type(ids).name], [-1, -1]),
        "probabilities": ("FP32", [count, -1, -1]),
        "confidence": ("FP32", [-1, -1]),
    }
    offered = [name for name in predictor.outputs if name in shapes]
    return (
        [{"name": "image", "datatype": "BYTES", "shape": [1]}],
        [{"name": name, "datatype": shapes[name][0], "shape": shapes[name][1]} for name in offered],
    )


def read_request(
    model: Model, body: bytes, json_length: str | None, query: options.Pairs
) -> SegmentRequest[bytes]:
    if json_length == "0":  # The whole body is the one input.
        image = bodies.image_file(body, "the body", f"send JSON with no {JSON_LENGTH}")
        asked = _options(query, model)
        return SegmentRequest(
            model.predictor,
            image,
            asked,
            lambda spec: _writer(spec, {asked.output: True}, model.version),
        )
    if json_length is None and not body[:256].lstrip(b"\xef\xbb\xbf \t\r\n").startswith(
        (b"{", b"[")
    ):
        raise Malformed(
            f"the body is not JSON; to send an image file alone, set the header {JSON_LENGTH}: 0"
        )
    length = len(body) if json_length is None else _number(json_length, JSON_LENGTH, len(body))
    given = bodies.validated(InferRequest, bodies.json_object(body[:length]))
    parameters = given.parameters or {}
    pairs = [
        (name, value)
        for name, value in parameters.items()
        if name not in _NOT_OPTIONS and not name.startswith("sequence_")
    ]
    asked = _options(query + pairs, model)
    binary = parameters.get("binary_data_output") is True
    wanted: dict[Output, bool] = {
        item.name: (item.parameters or {}).get("binary_data", binary) is True
        for item in given.outputs or ()
    }
    wanted = wanted or {asked.output: binary}
    image = _image(given.inputs[0], body, length)
    return SegmentRequest(
        model.predictor, image, asked, lambda spec: _writer(spec, wanted, model.version, given.id)
    )


def _options(pairs: options.Pairs, model: Model) -> Options:
    asked = options.read(pairs, model, (*DECIDING, "output", "classes", "threshold"))
    if asked.output not in get_args(Name):
        raise BadOption(f"output={asked.output} is not a tensor; use /segment for it")
    return asked


def _number(value: object, name: str, most: int) -> int:
    text = str(value)
    if not (text.isascii() and text.isdigit() and len(text) < 12 and int(text) <= most):
        raise Malformed(f"{name} is {quoted(value)}, but must be a number from 0 to {most}")
    return int(text)


def _image(tensor: InferInput, body: bytes, start: int) -> bytes:
    size = (tensor.parameters or {}).get("binary_data_size")
    left = len(body) - start
    if tensor.data and size is None and not left:
        text = tensor.data[0]
        return bodies.from_base64(text if isinstance(text, str) else text[0])
    if tensor.data or size is None:
        raise Malformed("the input needs either data, or binary_data_size and bytes after the JSON")
    inner = int.from_bytes(body[start : start + 4], "little")
    if _number(size, "binary_data_size", left) != left or inner != left - 4:
        raise Malformed(
            f"{left} bytes follow the JSON, but binary_data_size is {size} and the element's own "
            f"length is {inner}; send one element: 4 bytes of length, then the file"
        )
    return bodies.image_file(body[start + 4 :], "the binary input", "put base64 in the JSON's data")


def _writer(
    spec: Spec, wanted: dict[Output, bool], version: int, request_id: str | None = None
) -> Writer[bytes]:
    """`wanted` says of each output whether it goes as binary."""
    for name in wanted:
        outputs.writers_for(spec, name, with_mask="mask" in wanted)
    return for_any_result(lambda spec: _tensors(spec, wanted, version, request_id), spec)


def _tensors(
    spec: SemanticSpec, wanted: dict[Output, bool], version: int, request_id: str | None
) -> Writer[bytes]:
    each = [outputs.writers_for(spec, name, with_mask=True).value(spec) for name in wanted]
    arrays = together(*each)
    headers: dict[str, str] = {}

    def write(result: SemanticResult, work: Work) -> Iterator[Part]:
        listed = []
        raw = []
        for (name, binary), array in zip(wanted.items(), arrays.write(result, work), strict=True):
            item: Json = {"name": name, "datatype": _TYPES[array.dtype.name], "shape": array.shape}
            if binary:
                item["parameters"] = {"binary_data_size": array.nbytes}
                raw.append(tensors.raw(array))
            else:
                item["data"] = tensors.numbers(array.ravel())
            listed.append(item)
        about = {"model_name": spec.model, "model_version": str(version), "id": request_id or ""}
        length = 0
        for text in tensors.document({**about, "outputs": tensors.items(listed)}):
            length += len(text)
            yield text
        if raw:
            headers[JSON_LENGTH] = str(length)
        yield from raw

    size = 0.0
    for writer, binary in zip(each, wanted.values(), strict=True):
        (layer,) = writer.layers
        ids = tensors.id_characters(256 if spec.chosen else len(spec.classes))
        characters = tensors.FLOAT_CHARACTERS if layer.dtype == np.float32 else ids
        size += layer.pixel_bytes if binary else layer.planes * characters
    media_type = "application/octet-stream" if any(wanted.values()) else "application/json"
    return replace(
        encoder(arrays.layers, write, size, arrays.scratch_bytes),
        media_type=media_type,
        headers=lambda: headers,
    )
