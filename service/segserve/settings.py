"""Every setting is defined here. Each is a flag and a SEGSERVE_* variable; a flag wins."""

import os
import re
from pathlib import Path
from typing import Any, Literal, get_args

from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationError, field_validator

from segserve.errors import SetupError, explain
from segserve.system.limits import MB, usable_cores, usable_memory

Precision = Literal["float32", "bfloat16", "float16"]
ProviderName = Literal["cpu", "openvino", "cuda", "cann", "webgpu"]
"""Each name has a file in runtime/providers/, which holds all that is known about the provider."""
_PROVIDERS = get_args(ProviderName)
_PLAIN_URL = re.compile(r"https?://([\w.-]+|\[[0-9a-fA-F:.]+\])(:[0-9]{1,5})?(/[\w./~-]*)?")
ALL = "all"
"""In required_models, this stands for every model that the first scan finds."""


class Settings(BaseModel):
    """The process's settings, validated."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    store: Path | None = Field(None, description="folder of models; else ./model_store")
    default_model: str | None = Field(None, description="the model to use when none is named")
    provider: Literal["auto", ProviderName] = Field(
        "auto",
        description=f"where the network runs: auto, {', '.join(_PROVIDERS[:-1])} or {_PROVIDERS[-1]}",
    )
    precision: Precision = Field(
        "float32", description="float32; bfloat16 on openvino; float16 on cuda and cann"
    )
    preprocess: Literal["opencv", "graph"] = Field(
        "opencv", description="where pixels are normalised: opencv or graph"
    )
    optimize: bool = Field(True, description="rewrite the network into a faster one, at load")
    threads: int = Field(
        default_factory=usable_cores, ge=1, le=1024, description="cores to use; else the quota"
    )
    max_megapixels: float = Field(128, gt=0, description="largest image")
    max_network_megapixels: float = Field(26, gt=0, description="largest input of the network")
    max_memory_mb: float = Field(
        default_factory=lambda: usable_memory() / MB,
        gt=0,
        description="memory to stay within; else the cgroup's limit",
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="debug, info, warning or error"
    )
    log_format: Literal["text", "json"] = Field("text", description="text or json")

    host: str = Field("127.0.0.1", description="address to listen on")
    port: int = Field(8080, ge=0, le=65535, description="port to listen on; 0 picks a free one")
    metrics_port: int | None = Field(
        None, ge=0, le=65535, description="a port for /metrics alone, with no key"
    )
    required_models: str = Field("", description="models that readiness needs, with commas; or all")
    load: Literal["all", "on-demand"] = Field(
        "all", description="all; or on-demand, which loads a model when a request names it"
    )
    workers: int = Field(1, ge=1, le=256, description="processes, which share threads and memory")
    api_key: SecretStr | None = Field(None, description="key that clients must send")
    cors_origins: str = Field("", description="origins that browsers may call from, with commas")
    max_upload_mb: float = Field(128, gt=0, description="largest request body")
    max_response_mb: float = Field(256, gt=0, description="largest reply")
    max_frames: int = Field(36_000, ge=1, description="most frames in an uploaded video")
    max_queue: int = Field(64, ge=0, le=10_000, description="requests that may wait for a core")
    timeout: float = Field(
        120, gt=0, description="seconds for an upload, for its work, and for one run at load"
    )
    drain_seconds: float = Field(0, ge=0, description="seconds to keep serving after SIGTERM")
    watch: bool = Field(True, description="pick up changed model folders")
    label_studio_url: str | None = Field(
        None, description="address of the Label Studio whose images may be fetched"
    )
    label_studio_token: SecretStr | None = Field(
        None, description="its personal access token, or a legacy one"
    )

    @field_validator(
        "provider", "precision", "preprocess", "load", "log_level", "log_format", mode="before"
    )
    @classmethod
    def _any_case(cls, value: object) -> object:
        return value.lower() if isinstance(value, str) else value

    @field_validator("label_studio_url")
    @classmethod
    def _plain_url(cls, value: str | None) -> str | None:
        if value is not None and not _PLAIN_URL.fullmatch(value):
            # The usual message would quote the value, which may hold a password.
            raise SetupError(
                "label_studio_url must be an address with no user, query or fragment, such as "
                "http://localhost:8080"
            )
        return value

    @property
    def load_timeout(self) -> float:
        """The seconds for one run of a graph at load, which is slower than a request's run."""
        return max(self.timeout, 10)

    @property
    def on_demand(self) -> bool:
        return self.load == "on-demand"

    @property
    def required(self) -> list[str]:
        return [name.strip() for name in self.required_models.split(",") if name.strip()]

    @classmethod
    def read(cls, **given: Any) -> "Settings":
        """Read the environment. The values that are given override it."""
        values = {name: os.environ.get(variable(name), "").strip() for name in cls.model_fields}
        for name in ("port", "metrics_port"):
            # Kubernetes sets SEGSERVE_PORT=tcp://... in every pod near a Service of our name.
            if "://" in values[name]:
                del values[name]
        values |= {name: value for name, value in given.items() if value is not None}
        try:
            return cls.model_validate({k: v for k, v in values.items() if v != ""})
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            source = (
                f" (check {flag(name)} and {variable(name)})" if name in cls.model_fields else ""
            )
            raise SetupError(explain(error, cls.model_fields, "setting") + source) from None


SERVER_ONLY = (
    "host",
    "port",
    "metrics_port",
    "required_models",
    "load",
    "workers",
    "api_key",
    "cors_origins",
    "max_upload_mb",
    "max_response_mb",
    "max_queue",
    "drain_seconds",
    "watch",
    "max_frames",
    "label_studio_url",
    "label_studio_token",
)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return "SEGSERVE_" + name.upper()
