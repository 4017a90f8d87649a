"""x86 processors, through the CPU plugin of Intel's OpenVINO."""

import json

import onnxruntime as ort

from segserve.runtime.graph import for_device
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.providers.provider import (
    Provider,
    ProviderOptions,
)

_CACHED_SHAPES = "64"  # The default keeps the kernels of thousands of input sizes.


class OpenVino(Provider):
    """Its options in capitals are properties of the CPU plugin, which takes them as JSON."""

    def add_to_session(
        self, session: ort.SessionOptions, options: ProviderOptions, threads: int, callers: int
    ) -> list[tuple[str, ProviderOptions]]:
        session.intra_op_num_threads = 1  # OpenVINO has threads of its own.
        properties = {
            "INFERENCE_NUM_THREADS": str(threads * callers),
            "NUM_STREAMS": str(callers),
            "ENABLE_CPU_PINNING": "NO",
            "CPU_RUNTIME_CACHE_CAPACITY": _CACHED_SHAPES,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
        }
        properties |= {key: value for key, value in options.items() if key.isupper()}
        passed = {
            "num_of_threads": str(threads * callers),
            "num_streams": str(callers),
            "load_config": json.dumps({"CPU": properties}),
        }
        passed |= {key: value for key, value in options.items() if not key.isupper()}
        return [(self.ort_name, passed)]

    def compatible_graph(self, model: Graph) -> Graph:
        return for_device.without_constant_outputs(model)


PROVIDER = OpenVino(
    name="openvino",
    ort_name="OpenVINOExecutionProvider",
    wheel="onnxruntime-openvino",
    packages="onnxruntime-openvino",
    reads_fused_operators=False,
    x86_rewrites="layers",
    # Winograd's transforms cost a narrower layer more than they save.
    least_winograd_channels=64,
    # A shared session hands each run to another thread, which costs a small network a tenth.
    prefers_own_sessions=True,
    needs="an x86 processor",
    # Left alone, it chooses bfloat16 wherever the processor has it.
    defaults={"device_type": "CPU", "INFERENCE_PRECISION_HINT": "f32"},
    weight_copies=3,
    precisions={"bfloat16": {"INFERENCE_PRECISION_HINT": "bf16"}},
)
