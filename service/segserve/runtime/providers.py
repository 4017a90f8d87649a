"""Where networks run, with every provider option in one place. Nothing here falls back."""

import importlib.metadata
from dataclasses import dataclass, field
from typing import Any

import onnxruntime as ort

from segserve.errors import ModelError, SetupError

_UNINSTALL = "pip uninstall -y onnxruntime onnxruntime-gpu onnxruntime-cann"
_WHEELS = ("onnxruntime", "onnxruntime-gpu", "onnxruntime-cann", "onnxruntime-openvino")


@dataclass(frozen=True)
class Provider:
    """An onnxruntime execution provider, with the options that keep its masks exact."""

    name: str
    ort_name: str
    requirement: str
    needs: str = ""
    defaults: dict[str, str] = field(default_factory=dict)
    arena_option: str | None = None
    max_shapes: int | None = None
    """For a provider that compiles each input shape, and keeps it until the session ends."""
    process_wide: tuple[str, ...] = ()
    """Options that the first compile fixes for every model."""

    @property
    def is_device(self) -> bool:
        return self.name != "cpu"

    @property
    def install(self) -> str:
        return f"{_UNINSTALL} && pip install {self.requirement}"


CPU = Provider("cpu", "CPUExecutionProvider", "onnxruntime")
CUDA = Provider(
    "cuda",
    "CUDAExecutionProvider",
    "'onnxruntime-gpu[cuda,cudnn]'",
    needs="an NVIDIA GPU with its driver, CUDA and cuDNN",
    defaults={
        "use_tf32": "0",
        # The exhaustive search stalls on every new shape, and DEFAULT is cuDNN's slow fallback.
        "cudnn_conv_algo_search": "HEURISTIC",
        "arena_extend_strategy": "kSameAsRequested",
    },
    arena_option="gpu_mem_limit",
)
CANN = Provider(
    "cann",
    "CANNExecutionProvider",
    "onnxruntime-cann==1.24.4 'numpy<2' 'opencv-python-headless<4.12'",
    needs="an Ascend NPU with its driver, and the CANN toolkit's set_env.sh sourced",
    defaults={
        # must_keep_origin_dtype would refuse every convolution on chips that have no fp32 one.
        "precision_mode": "force_fp32",
        "op_select_impl_mode": "high_precision",
        "arena_extend_strategy": "kSameAsRequested",
        # These write into the working directory, where a later start would find a stale .om.
        "dump_om_model": "0",
        "dump_graphs": "0",
    },
    arena_option="npu_mem_limit",
    max_shapes=16,
    process_wide=("precision_mode", "op_select_impl_mode", "optypelist_for_implmode"),
)
PROVIDERS = {provider.name: provider for provider in (CUDA, CANN, CPU)}
_fixed_by_first_model: dict[str, str | None] = {}


def resolve(name: str) -> Provider:
    """The provider that a setting means, if the installed wheel has it."""
    wheels = [w for w in _WHEELS if any(importlib.metadata.distributions(name=w))]
    if len(wheels) > 1:
        keep = (
            CANN if "onnxruntime-cann" in wheels else CUDA if "onnxruntime-gpu" in wheels else CPU
        )
        raise SetupError(
            f"{' and '.join(wheels)} are both installed and overwrite each other's files; "
            f"keep one: {keep.install}"
        )
    built = [p for p in PROVIDERS.values() if p.ort_name in ort.get_available_providers()]
    provider = built[0] if name == "auto" else PROVIDERS[name]
    if provider not in built:
        raise SetupError(
            f"provider {name} is not in the installed onnxruntime, which has no "
            f"{provider.ort_name}; install it: {provider.install}"
        )
    if provider is CUDA:
        ort.preload_dlls()
    return provider


def options_for(
    provider: Provider, overrides: dict[str, dict[str, Any]], arena: int
) -> dict[str, str]:
    """Our defaults under a model's own choices. `arena` is the most device memory it should need."""
    options = dict(provider.defaults)
    if provider.arena_option:
        options[provider.arena_option] = str(arena)
    for key, value in overrides.get(provider.name, {}).items():
        options[key] = str(int(value) if isinstance(value, bool) else value)
    for key in provider.process_wide:
        fixed = _fixed_by_first_model.setdefault(key, options.get(key))
        if fixed != options.get(key):
            raise ModelError(
                f"provider_options: {key} is {fixed} for this whole process, because {provider.name} "
                "takes it from the first model; give every model the same value, and restart"
            )
    return options
