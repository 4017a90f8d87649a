"""The most that one run on a device can take, whatever else the device is doing."""

import math
from dataclasses import dataclass

from segserve.geometry import Size
from segserve.runtime.footprint import Footprint
from segserve.runtime.providers import ProviderConfig


@dataclass(frozen=True)
class DeviceLimits:
    """The bytes of a run's largest tensor, and of all its tensors together."""

    tensor: float = math.inf
    memory: float = math.inf

    @staticmethod
    def of(target: ProviderConfig) -> "DeviceLimits":
        provider = target.provider
        options = target.options()
        return DeviceLimits(provider.largest_tensor(options), provider.device_memory(options))

    def allow(self, footprint: Footprint, size: Size) -> bool:
        return footprint.largest(size) <= self.tensor and footprint.peak(size) <= self.memory
