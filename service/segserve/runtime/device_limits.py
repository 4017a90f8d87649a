"""The most that one run on a device can take, whatever else the device is doing."""

import ctypes
import math
import sys
from dataclasses import dataclass
from functools import cache

from segserve.geometry import Size
from segserve.runtime import providers
from segserve.runtime.footprint import Footprint
from segserve.runtime.providers import CUDA, ProviderConfig

_CUDA_TENSOR_BYTES = 4 << 31  # onnxruntime's CUDA kernels count a tensor's floats in 31 bits.


@dataclass(frozen=True)
class DeviceLimits:
    """The bytes of a run's largest tensor, and of all its tensors together."""

    tensor: float = math.inf
    memory: float = math.inf

    @staticmethod
    def of(target: ProviderConfig) -> "DeviceLimits":
        options = target.options()
        tensor = providers.largest_tensor(options) or math.inf
        stated = options.get(target.provider.arena_option or "", "")
        memory = (int(stated) if stated.isdecimal() else 0) or math.inf
        if target.provider is CUDA:
            installed = _cuda_memory(int(options.get("device_id", 0)))
            return DeviceLimits(_CUDA_TENSOR_BYTES, min(memory, installed))
        return DeviceLimits(tensor, memory)

    def allow(self, footprint: Footprint, size: Size) -> bool:
        return footprint.largest(size) <= self.tensor and footprint.peak(size) <= self.memory


@cache
def _cuda_memory(index: int) -> float:
    """A GPU's bytes, used or not. Where the driver does not say, a run that is too large is refused."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        device, total = ctypes.c_int(), ctypes.c_size_t()
        driver.cuInit(0)
        driver.cuDeviceGet(ctypes.byref(device), index)
        driver.cuDeviceTotalMem_v2(ctypes.byref(total), device)
    except (OSError, AttributeError):
        return math.inf
    return total.value or math.inf
