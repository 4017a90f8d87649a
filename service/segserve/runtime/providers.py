"""Where networks run, with every provider option in one place. Nothing here falls back."""

import importlib.metadata
from dataclasses import dataclass, field
from typing import Any

import onnxruntime as ort

from segserve.errors import SetupError
from segserve.runtime import webgpu

_REPLACE_WITH = "pip uninstall -y onnxruntime onnxruntime-gpu onnxruntime-cann && pip install"
_WHEELS = ("onnxruntime", "onnxruntime-gpu", "onnxruntime-cann", "onnxruntime-openvino")


@dataclass(frozen=True)
class Fault:
    """A way in which a graph fails before the provider's compiler has taken its options."""

    sign: str
    """The call that onnxruntime's message names."""
    cause: str
    cure: str
    for_each_part: bool = False
    """Whether the call is made for each part of a graph that is split with the CPU."""


@dataclass(frozen=True)
class Provider:
    """An onnxruntime execution provider, with the options that keep its masks exact."""

    name: str
    ort_name: str
    install: str
    needs: str = ""
    otherwise: str = ""
    """The way out for hardware that `needs` excludes."""
    defaults: dict[str, str] = field(default_factory=dict)
    arena_option: str | None = None
    arena_name: str | None = None
    """What onnxruntime calls the device, if it can shrink the device's arena."""
    one_caller: bool = False
    """Whether opening or closing a session would corrupt another session's run."""
    max_shapes: int | None = None
    """For a provider that compiles each input shape, and keeps it until the session ends."""
    process_wide: tuple[str, ...] = ()
    """Options that the first compile fixes for every model."""
    faults: tuple[Fault, ...] = ()

    @property
    def is_device(self) -> bool:
        return self.name != "cpu"

    def fault_in(self, message: str) -> Fault | None:
        return next((fault for fault in self.faults if fault.sign in message), None)


CPU = Provider("cpu", "CPUExecutionProvider", f"{_REPLACE_WITH} onnxruntime")
CUDA = Provider(
    "cuda",
    "CUDAExecutionProvider",
    f"{_REPLACE_WITH} 'onnxruntime-gpu[cuda,cudnn]'",
    needs=(
        "CUDA and cuDNN, and with onnxruntime-gpu 1.32, NVIDIA driver 580 or later and a Turing, "
        "Ampere, Ada, Hopper or RTX Blackwell GPU (compute capability 7.5 to 9.0, or 12.0)"
    ),
    otherwise=(
        "For an older driver, or a Pascal or Volta GPU such as a P100 or V100, install the CUDA 12 "
        "build in its place: 'onnxruntime-gpu[cuda,cudnn]==1.24.4' 'nvidia-cudnn-cu12<9.11'"
    ),
    defaults={
        "use_tf32": "0",
        # The exhaustive search stalls on every new shape, and DEFAULT is cuDNN's slow fallback.
        "cudnn_conv_algo_search": "HEURISTIC",
        "arena_extend_strategy": "kSameAsRequested",
    },
    arena_option="gpu_mem_limit",
    arena_name="gpu",
)
CANN = Provider(
    "cann",
    "CANNExecutionProvider",
    f"{_REPLACE_WITH} onnxruntime-cann==1.24.4 'numpy<2' 'opencv-python-headless<4.12' "
    "attrs decorator scipy",
    needs="an Ascend NPU with its driver, and the CANN toolkit's set_env.sh sourced",
    defaults={
        # must_keep_origin_dtype would refuse every convolution on chips that have no fp32 one.
        "precision_mode": "force_fp32",
        "op_select_impl_mode": "high_precision",
        "arena_extend_strategy": "kSameAsRequested",
        # Without this the provider claims every node, and one that it lacks fails the model.
        "enable_cann_subgraph": "1",
        # These write into the working directory, where a later start would find a stale .om.
        "dump_om_model": "0",
        "dump_graphs": "0",
    },
    arena_option="npu_mem_limit",
    max_shapes=16,
    process_wide=("precision_mode", "op_select_impl_mode", "optypelist_for_implmode"),
    faults=(
        Fault(
            "aclgrphBuildInitialize",
            "CANN's compiler cannot start",
            "source the toolkit's set_env.sh, pip install attrs decorator scipy, start in a folder "
            "that can be written to, and check the precision in provider_options",
        ),
        Fault(
            "aclgrphParseONNXFromMem",
            "CANN cannot read an operator or the opset of this graph",
            "its own log names which. Export at opset 13, or set enable_cann_graph: 0 in "
            "provider_options, which leaves more operators to the CPU",
            for_each_part=True,
        ),
    ),
)
WEBGPU = Provider(
    "webgpu",
    webgpu.ORT_NAME,
    "pip install '.[webgpu]' (in segserve's checkout)",
    needs=(
        "onnxruntime 1.24.4 or later and a GPU with its driver; on Linux, a Vulkan driver and "
        "loader (Debian's libvulkan1)"
    ),
    # With less validation, a shader that fails leaves garbage in the output and raises nothing.
    defaults={"validationMode": "basic"},
    one_caller=True,
    process_wide=("powerPreference", "dawnBackendType", "validationMode", webgpu.BINDING_OPTION),
)
# `auto` takes the first that is installed, so it never gets past the CPU.
PROVIDERS = {provider.name: provider for provider in (CUDA, CANN, CPU, WEBGPU)}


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
    if name == WEBGPU.name:
        try:
            webgpu.register()
        except ImportError:
            raise SetupError(f"provider webgpu needs its extra: {WEBGPU.install}") from None
        except Exception as error:  # onnxruntime's errors share no base class.
            raise cannot_run(WEBGPU, str(error)) from None
        return WEBGPU
    built = [p for p in PROVIDERS.values() if p.ort_name in ort.get_available_providers()]
    provider = built[0] if name == "auto" else PROVIDERS[name]
    if provider not in built:
        raise SetupError(
            f"provider {name} is not in the installed onnxruntime, which has no "
            f"{provider.ort_name}. {_requirements(provider)}"
        )
    if provider is CUDA:
        ort.preload_dlls()
    return provider


def cannot_run(provider: Provider, cause: str) -> SetupError:
    return SetupError(
        f"provider {provider.name} cannot run here ({cause}). {_requirements(provider)}"
    )


def _requirements(provider: Provider) -> str:
    needs = f"It needs {provider.needs}; its packages install with: {provider.install}"
    return ". ".join(
        filter(None, (needs, provider.otherwise, "To use the CPU, pass --provider cpu"))
    )


def largest_tensor(options: dict[str, str]) -> int:
    """The bytes of the largest tensor that a session gets right, or 0 if there is no such limit.

    WebGPU splits a larger one among several bindings, and some of its shaders read only the first.
    """
    text = options.get(webgpu.BINDING_OPTION, "")
    return int(text) if text.isdecimal() else 0


def options_for(
    provider: Provider, overrides: dict[str, dict[str, Any]], arena: int
) -> dict[str, str]:
    """Our defaults under a model's own choices. `arena` is the most device memory it should need."""
    options = dict(provider.defaults)
    if provider.arena_option:
        options[provider.arena_option] = str(arena)
    for key, value in overrides.get(provider.name, {}).items():
        options[key] = str(int(value) if isinstance(value, bool) else value)
    return options
