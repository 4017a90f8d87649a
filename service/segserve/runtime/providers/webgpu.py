"""Any GPU, through onnxruntime's WebGPU plugin, which loads beside any of its wheels."""

import os
import re
from dataclasses import replace
from functools import cache

import onnxruntime as ort

from segserve.runtime.providers.provider import (
    Provider,
    ProviderOptions,
    stated_limit,
)

_BINDING_OPTION = "maxStorageBufferBindingSize"
_LEAST_BINDING = 128 << 20  # The WebGPU standard promises this much on every GPU.


class WebGpu(Provider):
    """A plugin, whose shaders can address only so many bytes as one tensor."""

    def load_libraries(self) -> None:
        _register()

    def for_this_device(self, tiny_model: bytes) -> Provider:
        limit = {_BINDING_OPTION: str(self._largest_binding(tiny_model))}
        return replace(self, defaults=self.defaults | limit)

    def add_to_session(
        self, session: ort.SessionOptions, options: ProviderOptions, threads: int, callers: int
    ) -> list[tuple[str, ProviderOptions]]:
        """A plugin is chosen by its device. Asking for it by name would give a CPU session."""
        devices = [device for device in ort.get_ep_devices() if device.ep_name == self.ort_name]
        if not devices:
            raise RuntimeError("the WebGPU plugin finds no GPU")
        session.add_provider_for_devices(devices[:1], options)
        return []

    def largest_exact_tensor(self, options: ProviderOptions) -> float:
        """A larger tensor is split among several bindings, and some shaders read only the first."""
        return stated_limit(options, _BINDING_OPTION)

    def _largest_binding(self, model: bytes) -> int:
        """The most bytes that this GPU lets a shader address as one tensor.

        The plugin tells this only by refusing more, and only while it has no session.
        """
        session = ort.SessionOptions()
        session.intra_op_num_threads = 1
        self.add_to_session(session, {_BINDING_OPTION: str(1 << 50)}, threads=1, callers=1)
        try:
            ort.InferenceSession(model, session, enable_fallback=0)
        except Exception as error:  # onnxruntime's errors share no base class.
            found = re.search(r"supported limit \((\d+)\)", str(error))
            if found:
                return int(found[1])
        return _LEAST_BINDING


@cache
def _register() -> None:
    import onnxruntime_ep_webgpu

    if os.environ.get("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER") != "1":
        # The plugin looks for a GPU, and then takes any Vulkan driver. Where that GPU has none,
        # it would take one that runs on the CPU.
        os.environ.setdefault("VK_LOADER_DRIVERS_DISABLE", "*lvp*,*swiftshader*")
    ort.register_execution_provider_library("webgpu", onnxruntime_ep_webgpu.get_library_path())


PROVIDER = WebGpu(
    name="webgpu",
    ort_name="WebGpuExecutionProvider",
    wheel=None,
    packages="'.[webgpu]' (in segserve's checkout)",
    is_device=True,
    needs=(
        "onnxruntime 1.24.4 or later and a GPU with its driver; on Linux, a Vulkan driver and "
        "loader (Debian's libvulkan1)"
    ),
    # With less validation, a shader that fails leaves garbage in the output and raises nothing.
    defaults={"validationMode": "basic"},
    one_caller=True,
    # From 0.5, the plugin gives wrong values in buffers that come from its process-wide allocator.
    shares_arena=False,
    process_wide=("powerPreference", "dawnBackendType", "validationMode", _BINDING_OPTION),
)
