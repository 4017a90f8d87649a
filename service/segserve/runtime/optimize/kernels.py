"""What onnxruntime's CPU kernels need and cost.

On x86 it runs convolutions and the nodes between them in a blocked layout, NCHWc, and converts
a tensor back to NCHW for each node that has no blocked kernel. Costs are in multiply-adds of a
blocked convolution, and were measured on an AMD EPYC.
"""

import math
import platform
from functools import cache
from pathlib import Path

import numpy as np

COPY = 15
"""The cost for each element of one pass over a tensor: an Add, a Concat or a change of layout."""
RESIZE = 30
"""The cost for each element that a bilinear Resize writes."""
NODE = 250_000
"""The cost of running a node at all."""


@cache
def block_size() -> int:
    """The channels in a block on this CPU, or 0 where onnxruntime has no blocked kernels."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return 0
    simd = np.show_config(mode="dicts")["SIMD Extensions"]
    features = [*simd.get("baseline", ()), *simd.get("found", ())]
    return 16 if any(name.startswith(("AVX512", "X86_V4")) for name in features) else 8


def has_matrix_units() -> bool:
    """Whether the CPU multiplies bfloat16 with Intel's AMX. Only Linux is asked."""
    info = Path("/proc/cpuinfo")
    return info.exists() and "amx_bf16" in info.read_text().split()


def whole_blocks(channels: int) -> int:
    """A number of channels, rounded up to whole blocks."""
    return math.ceil(channels / block_size()) * block_size()
