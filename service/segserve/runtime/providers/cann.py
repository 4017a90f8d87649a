"""Huawei's Ascend NPUs, through the CANN toolkit."""

import hashlib
from typing import TYPE_CHECKING

from segserve.runtime.graph import for_device
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.graph.weights import Weights
from segserve.runtime.providers.provider import (
    CompilerFailure,
    Provider,
)
from segserve.settings import Precision

if TYPE_CHECKING:
    from segserve.runtime.trials import Trials


class Cann(Provider):
    """It compiles a whole graph for each input shape."""

    def device_graph(
        self, model: Graph, trials: "Trials", precision: Precision
    ) -> tuple[Graph, Weights]:
        model = for_device.without_layer_norms(model)
        # Compiled graphs are cached under the graph's name and a hash that ignores weights.
        digest = hashlib.sha256(model.SerializeToString())
        for data in trials.weights.values():
            digest.update(data)
        model.graph.name = digest.hexdigest()[:32]
        return model, trials.weights


PROVIDER = Cann(
    name="cann",
    ort_name="CANNExecutionProvider",
    wheel="onnxruntime-cann",
    packages="onnxruntime-cann==1.24.4 'numpy<2' 'opencv-python-headless<4.12' attrs decorator scipy",
    is_device=True,
    reads_fused_operators=False,
    # A run would fix the precision for the whole process, before any model has chosen one.
    runs_when_checked=False,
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
    compiler_failures=(
        CompilerFailure(
            "aclgrphBuildInitialize",
            "CANN's compiler cannot start",
            "source the toolkit's set_env.sh, pip install attrs decorator scipy, start in a folder "
            "that can be written to, and check the precision in provider_options",
        ),
        CompilerFailure(
            "aclgrphParseONNXFromMem",
            "CANN cannot read an operator or the opset of this graph",
            "its own log names which. Export at opset 13, or set enable_cann_graph: 0 in "
            "provider_options, which leaves more operators to the CPU",
            for_each_part=True,
        ),
    ),
)
