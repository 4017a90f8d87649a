"""NVIDIA GPUs, through CUDA and cuDNN."""

import ctypes
import math
import sys
from functools import cache
from typing import TYPE_CHECKING

import onnxruntime as ort

from segserve.runtime.graph import for_device, lookup
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.graph.weights import Weights
from segserve.runtime.providers.provider import (
    Provider,
    ProviderOptions,
)
from segserve.settings import Precision

if TYPE_CHECKING:
    from segserve.runtime.trials import Trials

_LARGEST_TENSOR = 4 << 31  # onnxruntime's CUDA kernels count a tensor's floats in 31 bits.


class Cuda(Provider):
    """It computes in the types that a graph has, so float16 needs a converted graph."""

    def load_libraries(self) -> None:
        ort.preload_dlls()

    def precision_for(self, model: Graph, asked: Precision) -> Precision:
        return "float16" if for_device.has_float16_weights(model) else asked

    def device_graph(
        self, model: Graph, trials: "Trials", precision: Precision
    ) -> tuple[Graph, Weights]:
        if precision != "float16" or for_device.has_float16_weights(model):
            return model, trials.weights
        # The converter holds the weights as a message, as arrays and as bytes. Half of one stays.
        stored = lookup.weight_bytes(model)
        with trials.keeping(stored // 2), trials.reserving(3 * stored):
            return for_device.in_float16(model, trials.weights)

    def largest_tensor(self, options: ProviderOptions) -> float:
        return _LARGEST_TENSOR

    def device_memory(self, options: ProviderOptions) -> float:
        installed = _installed_memory(int(options.get("device_id", 0)))
        return min(super().device_memory(options), installed)


@cache
def _installed_memory(index: int) -> float:
    """All the bytes that a GPU has, used or not, or infinity if the driver does not say."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        device = ctypes.c_int()
        total = ctypes.c_size_t()
        driver.cuInit(0)
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceTotalMem_v2(ctypes.byref(total), device)
    except (OSError, AttributeError):
        return math.inf
    return total.value or math.inf


PROVIDER = Cuda(
    name="cuda",
    ort_name="CUDAExecutionProvider",
    wheel="onnxruntime-gpu",
    packages="'onnxruntime-gpu[cuda,cudnn]'",
    is_device=True,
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
