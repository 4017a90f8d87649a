"""onnxruntime's WebGPU plugin, which loads beside any of its wheels."""

import os
import re
from functools import cache

import onnxruntime as ort

ORT_NAME = "WebGpuExecutionProvider"
BINDING_OPTION = "maxStorageBufferBindingSize"
_LEAST_BINDING = 128 << 20  # The WebGPU standard promises this much on every GPU.


@cache
def register() -> None:
    """Raises ImportError without the extra."""
    import onnxruntime_ep_webgpu

    if os.environ.get("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER") != "1":
        # The plugin looks for a GPU, and then takes any Vulkan driver. Where that GPU has none,
        # it would take one that runs on the CPU.
        os.environ.setdefault("VK_LOADER_DRIVERS_DISABLE", "*lvp*,*swiftshader*")
    ort.register_execution_provider_library("webgpu", onnxruntime_ep_webgpu.get_library_path())


def add_to(session_options: ort.SessionOptions, options: dict[str, str]) -> None:
    """A plugin is chosen by its device. Asking for it by name would give a CPU session."""
    devices = [device for device in ort.get_ep_devices() if device.ep_name == ORT_NAME]
    if not devices:
        raise RuntimeError("the WebGPU plugin finds no GPU")
    session_options.add_provider_for_devices(devices[:1], options)


def largest_binding(model: bytes) -> int:
    """The most bytes that this GPU lets a shader address as one tensor.

    The plugin tells this only by refusing more, and only while it has no session.
    """
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    add_to(options, {BINDING_OPTION: str(1 << 50)})
    try:
        ort.InferenceSession(model, options, enable_fallback=0)
    except Exception as error:  # onnxruntime's errors share no base class.
        if found := re.search(r"supported limit \((\d+)\)", str(error)):
            return int(found[1])
    return _LEAST_BINDING
