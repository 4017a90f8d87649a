"""The shapes of the Open Inference Protocol's replies, for the API reference."""

from typing import Literal

from pydantic import BaseModel, Field


class ServerLive(BaseModel):
    """Whether the server is alive."""

    live: bool


class ServerReady(BaseModel):
    """Whether the server has its models ready."""

    ready: bool
    reason: str | None = Field(None, description="Why it is not.")


class ServerMetadata(BaseModel):
    """The server, and the extensions of the protocol that it has."""

    name: str
    version: str
    extensions: list[str]


class ModelNames(BaseModel):
    """Every model in the store."""

    models: list[str]


class ModelReady(BaseModel):
    """Whether a model is ready."""

    name: str
    ready: bool


class TensorMetadata(BaseModel):
    """An input or an output."""

    name: str
    datatype: Literal["BYTES", "UINT8", "UINT16", "FP32"]
    shape: list[int] = Field(description="In metadata, -1 stands for any length.")


class ModelMetadata(BaseModel):
    """What a model takes and gives."""

    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


class TensorConfig(BaseModel):
    """An input or an output, in Triton's words."""

    name: str
    data_type: Literal["TYPE_STRING", "TYPE_UINT8", "TYPE_UINT16", "TYPE_FP32"]
    dims: list[int]


class ModelConfig(BaseModel):
    """What a model takes and gives, in Triton's words."""

    name: str
    platform: str
    max_batch_size: Literal[0]
    input: list[TensorConfig]
    output: list[TensorConfig]


class BinaryData(BaseModel):
    """The bytes that a tensor takes after the JSON."""

    binary_data_size: int


class OutputTensor(TensorMetadata):
    """One result."""

    data: list[float] | None = Field(None, description="Flat and row-major, unless it is binary.")
    parameters: BinaryData | None = None


class InferReply(BaseModel):
    """The JSON of an infer reply."""

    model_name: str
    model_version: str
    id: str
    outputs: list[OutputTensor]


class RepositoryEntry(BaseModel):
    """A model and its state."""

    name: str
    version: str
    state: Literal["READY", "LOADING", "UNAVAILABLE"]
    reason: str = Field(description="That it is idle, why its last load failed, or empty.")


class InferError(BaseModel):
    """An error as the protocol gives it."""

    error: str
