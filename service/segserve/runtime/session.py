"""The one place where onnxruntime sessions are made."""

import re
from collections.abc import Callable
from functools import cache
from typing import TypeAlias

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

from segserve.errors import ModelError, SetupError
from segserve.imaging.arrays import Array
from segserve.runtime import providers
from segserve.runtime.graph.edit import IR_VERSION, OPSET, Graph
from segserve.runtime.providers import CANN, CPU, Provider
from segserve.system.allocator import trim_heap

Session: TypeAlias = ort.InferenceSession
_FATAL_ONLY = 4  # Errors reach us as exceptions, so onnxruntime need not print them.
SHRINK = ("memory.enable_memory_arena_shrinkage", "cpu:0")


def cause(error: Exception) -> str:
    """onnxruntime's message on one line, without its source paths and C++ signatures."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    return re.sub(r"/\S+\.(cc|h|cu):\d+ (\S+ )?\S*\(.*?\)( const)? ", "", text)[:400].rstrip(". ")


def _options(threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Left alone, onnxruntime counts the host's cores, pins threads to them and spins while idle.
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


@cache
def _share_one_arena() -> None:
    """All sessions draw on one arena, so a second session or model costs only its weights."""
    memory = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    same_as_requested = 1  # Regions that double in size end up wholly resident.
    ort.create_and_register_allocator(
        memory, ort.OrtArenaCfg({"arena_extend_strategy": same_as_requested})
    )


def open_session(
    model: bytes, provider: Provider, provider_options: dict[str, str], threads: int
) -> Session:
    _share_one_arena()
    options = _options(threads)
    options.add_session_config_entry("session.use_env_allocators", "1")
    # Weights stay out of the arena, where they would pin regions that could be given back.
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    options.enable_mem_pattern = False  # A pattern would be kept for every shape ever seen.
    if provider.is_device:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if provider is CANN:
        # Higher levels fuse into operators of onnxruntime's own, which Huawei's parser lacks.
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    try:
        # Without enable_fallback=0, a failure now or in any later run rebuilds this on the CPU.
        session = Session(
            model, options, [(provider.ort_name, provider_options)], enable_fallback=0
        )
    except Exception as error:  # onnxruntime's errors share no base class.
        raise ModelError(
            f"onnxruntime cannot load the graph on {provider.name}: {cause(error)}"
        ) from None
    if session.get_providers()[0] != provider.ort_name:
        raise ModelError(f"onnxruntime could not load the libraries of {provider.ort_name}")
    return session


def nodes_on_cpu(session: Session) -> int:
    parts = session.get_provider_graph_assignment_info()
    return sum(len(part.get_nodes()) for part in parts if part.ep_name == CPU.ort_name)


def trial(model: Graph) -> Callable[[dict[str, Array]], list[Array]]:
    """A graph as written, on the CPU, for examining it. Its memory goes when it does."""
    options = _options(1)
    # The session keeps its own arena, since glibc cannot reuse aligned blocks between small ones.
    options.enable_mem_pattern = False
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED  # This keeps the written order.
    try:
        session = Session(model.SerializeToString(), options, [CPU.ort_name])
    except Exception as error:
        raise ModelError(
            f"onnxruntime cannot load the graph: {cause(error)}; convert it again, at opset 13"
        ) from None

    def run(feed: dict[str, Array]) -> list[Array]:
        try:
            return list(session.run(None, feed))
        except Exception as error:
            raise ModelError(cause(error)) from None

    return run


def _tiny_convolution() -> tuple[bytes, dict[str, Array]]:
    one = np.ones((1, 1, 1, 1), np.float32)
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, one.shape) for name in "xy")
    node = helper.make_node("Conv", ["x", "w"], ["y"])
    graph = helper.make_graph([node], "check", [x], [y], [numpy_helper.from_array(one, "w")])
    model = helper.make_model(
        graph, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)]
    )
    return model.SerializeToString(), {"x": one}


def working_provider(name: str) -> Provider:
    """The provider that a setting means, once it has been seen to work."""
    provider = providers.resolve(name)
    if provider.is_device:
        model, feed = _tiny_convolution()
        try:
            session = open_session(model, provider, provider.defaults, 1)
            # A missing cuDNN shows only at the first Conv. On CANN a run here would fix the
            # precision for the process before any model has had its say.
            if not provider.process_wide:
                session.run(None, feed)
        except Exception as error:
            raise SetupError(
                f"provider {provider.name} cannot run here ({cause(error)}). It needs "
                f"{provider.needs}; its packages install with: {provider.install}. "
                "To use the CPU, pass --provider cpu"
            ) from None
    return provider


@cache
def _shrink_session() -> tuple[Session, dict[str, Array]]:
    model, feed = _tiny_convolution()
    return open_session(model, CPU, {}, 1), feed


def release_idle_memory() -> None:
    """Give back what the arena and the heap keep for the next request."""
    session, feed = _shrink_session()
    run = ort.RunOptions()
    run.add_run_config_entry(*SHRINK)  # An arena can be shrunk only at the end of a run.
    session.run(None, feed, run)
    trim_heap()
