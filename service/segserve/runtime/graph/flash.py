"""Whether onnxruntime's MultiHeadAttention works in blocks, and so never holds all its scores.

It does so on the CPU for float32 queries, keys and values of three axes, with no mask, bias or
cache. It must also know the size of the processor's L2 cache, which older releases do not on
Linux for aarch64, and ORT_DISABLE_FLASH_ATTENTION must not be set.
"""

from functools import cache

import numpy as np
import onnxruntime as ort
from onnx import NodeProto, TensorProto, helper

from segserve.runtime.graph.lookup import IR_VERSION, OPSET

OPERATOR = "MultiHeadAttention"
DOMAIN = "com.microsoft"
MARK = "fused by segserve for the CPU"
"""The description of a fused node. One that a graph came with may have a mask, or run on a device."""


def is_used_by(node: NodeProto) -> bool:
    return node.doc_string == MARK and is_available()


@cache
def is_available() -> bool:
    """Ask the kernel itself for the mean of two values whose sum overflows.

    In blocks, it divides by the sum of the weights last, and so gives infinity. With all the
    scores at hand, it divides first.
    """
    node = helper.make_node(OPERATOR, ["x", "x", "v"], ["y"], domain=DOMAIN, num_heads=1)
    x, v, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xvy")
    model = helper.make_model(
        helper.make_graph([node], "flash", [x, v], [y]),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(DOMAIN, 1)],
    )
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    zeros = np.zeros((1, 2, 1), np.float32)
    (mean,) = session.run(None, {"x": zeros, "v": np.full_like(zeros, 3e38)})
    return bool(np.isinf(mean).all())
