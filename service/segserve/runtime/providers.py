"""Where networks run, with every provider option in one place. Nothing here falls back."""

import importlib.metadata
from dataclasses import dataclass, field
from typing import Any

import onnxruntime as ort

from segserve.errors import ModelError, SetupError
from segserve.runtime import webgpu
from segserve.settings import Precision
from segserve.system.limits import has_bfloat16

_WHEELS = {
    "onnxruntime": "cpu",
    "onnxruntime-openvino": "openvino",
    "onnxruntime-gpu": "cuda",
    "onnxruntime-cann": "cann",
}
_REPLACE_WITH = f"pip uninstall -y {' '.join(_WHEELS)} && pip install"


@dataclass(frozen=True)
class Fault:
    """A way in which a graph fails before the provider's compiler has taken its options."""

    sign: str
    """The call that onnxruntime's message names."""
    cause: str
    fix: str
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
    has_bytes: bool = False
    """Whether it has kernels for uint8, so that pixels and labels can cross to it as bytes."""
    weight_copies: int = 1
    """How many times a session on the processor holds the weights."""
    one_caller: bool = False
    """Whether opening or closing a session would corrupt another session's run."""
    shares_arena: bool = True
    """Whether its sessions may use onnxruntime's process-wide allocators."""
    max_shapes: int | None = None
    """For a provider that compiles each input shape, and keeps it until the session ends."""
    process_wide: tuple[str, ...] = ()
    """Options that the first compile fixes for every model."""
    faults: tuple[Fault, ...] = ()
    vendor_calls: tuple[str, ...] = ()
    """Names in the message of a failure that is the device's, and not the input's."""
    precisions: dict[Precision, dict[str, str]] = field(default_factory=dict)
    """The options for each precision that it has, beside float32."""
    refused: dict[str, str] = field(default_factory=dict)
    """Options that cannot be switched on, each with the reason."""

    @property
    def is_device(self) -> bool:
        return self.name not in ("cpu", "openvino")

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
    has_bytes=True,
    vendor_calls=("CUDNN_FE failure", "CUDNN failure", "CUBLAS failure", "CUDA failure"),
    # Without TF32, cuDNN also leaves out the tensor cores for float16.
    precisions={"float16": {"use_tf32": "1"}},
    refused={"enable_cuda_graph": "a replayed graph gives a plain run no outputs"},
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
    has_bytes=True,
    max_shapes=16,
    vendor_calls=("aclmdlLoad", "aclmdlExecute", "aclrtMalloc", "aclrtMemcpy"),
    precisions={"float16": {"precision_mode": "force_fp16"}},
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
    # From 0.5, the plugin gives wrong values in buffers that come from its process-wide allocator.
    shares_arena=False,
    process_wide=("powerPreference", "dawnBackendType", "validationMode", webgpu.BINDING_OPTION),
)
OPENVINO = Provider(
    "openvino",
    "OpenVINOExecutionProvider",
    f"{_REPLACE_WITH} onnxruntime-openvino",
    needs="an x86 processor",
    # Left alone, it chooses bfloat16 wherever the processor has it.
    defaults={"device_type": "CPU", "INFERENCE_PRECISION_HINT": "f32"},
    weight_copies=3,
    precisions={"bfloat16": {"INFERENCE_PRECISION_HINT": "bf16"}},
)
# `auto` takes the first that is installed, so it never gets past the CPU.
PROVIDERS = {provider.name: provider for provider in (CUDA, CANN, OPENVINO, CPU, WEBGPU)}


def resolve(name: str) -> Provider:
    """The provider that a setting means, if the installed wheel has it."""
    wheels = [w for w in _WHEELS if any(importlib.metadata.distributions(name=w))]
    if len(wheels) > 1:
        keep = PROVIDERS[_WHEELS[wheels[-1]]]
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


@dataclass(frozen=True)
class ProviderConfig:
    """Where and how a model's networks run."""

    provider: Provider
    overrides: dict[str, dict[str, Any]] = field(default_factory=dict)
    threads: int = 1
    precision: Precision = "float32"

    @property
    def is_exact(self) -> bool:
        """Whether it has our defaults, which are the provider's most exact options."""
        options = {key: value for key, value in self.options().items() if key != "device_id"}
        return options == ProviderConfig(self.provider).options()

    def options(self, arena: int = 0) -> dict[str, str]:
        """Our defaults under a model's own choices. `arena` is the most device memory it should need."""
        provider = self.provider
        options = provider.defaults | provider.precisions.get(self.precision, {})
        if provider.arena_option:
            options[provider.arena_option] = str(arena)
        for key, value in self.overrides.get(provider.name, {}).items():
            options[key] = str(int(value) if isinstance(value, bool) else value)
        for key, reason in provider.refused.items():
            if options.get(key, "0").lower() not in ("0", "false"):
                raise ModelError(
                    f"provider_options: {key} cannot be used, since {reason}; leave it out"
                )
        return options


def check_precision(provider: Provider, precision: Precision) -> None:
    if precision != "float32" and precision not in provider.precisions:
        others = " or ".join(p.name for p in PROVIDERS.values() if precision in p.precisions)
        raise ModelError(
            f"precision {precision} needs the provider {others}, not {provider.name}; use float32"
        )
    if precision == "bfloat16" and not has_bfloat16():
        raise ModelError(
            "precision bfloat16 needs a processor with AVX512-BF16 or AMX; use float32"
        )
