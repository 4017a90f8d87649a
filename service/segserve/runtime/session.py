"""Making onnxruntime sessions, and running them."""

import threading
from contextlib import suppress
from functools import cache
from typing import TypeAlias

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

from segserve.context import RequestContext
from segserve.errors import ModelError
from segserve.imaging.arrays import Array
from segserve.runtime import failures, providers
from segserve.runtime.graph.lookup import IR_VERSION, OPSET
from segserve.runtime.graph.weights import Weights
from segserve.runtime.providers import CPU, Provider
from segserve.system.allocator import register_arena

Session: TypeAlias = ort.InferenceSession
Feed: TypeAlias = dict[str, Array]
HOST_ARENA = "cpu:0"
_FATAL_ONLY = 4  # Errors reach us as exceptions, so onnxruntime need not print them.
_checking = threading.Lock()


def session_options(threads: int, weights: Weights) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # Left alone, onnxruntime counts the host's cores, pins threads to them and spins while idle.
    options.intra_op_num_threads = threads
    # Spinning between a run's operators saves a tenth of a lone request's time.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.enable_mem_pattern = False  # A pattern would be kept for every shape ever seen.
    # With more channels at a time, a large 1x1 convolution's planes evict each other from the cache.
    options.add_session_config_entry("mlas.nchwc_pointwise_conv_max_input_channel_batch", "32")
    if weights:
        buffers = list(weights.values())
        options.add_external_initializers_from_files_in_memory(
            list(weights), buffers, list(map(len, buffers))
        )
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
    model, feed = _tiny_convolution()
    options = session_options(1, {})
    options.add_session_config_entry("session.use_env_allocators", "1")
    tiny = Session(model, options, [CPU.ort_name])

    def shrink() -> None:
        # An arena can be shrunk only at the end of a run. An output in it would pin a region.
        binding = tiny.io_binding()
        binding.bind_cpu_input("x", feed["x"])
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_numpy(feed["x"].copy()))
        tiny.run_with_iobinding(binding, _run_options(HOST_ARENA))

    register_arena(shrink)


def open_session(
    model: bytes,
    weights: Weights,
    provider: Provider,
    provider_options: dict[str, str],
    threads: int,
    callers: int = 1,
) -> Session:
    """Open a graph on a provider. `callers` is how many threads may run the session at once."""
    _share_one_arena()
    options = session_options(threads, weights)
    if provider.shares_arena:
        options.add_session_config_entry("session.use_env_allocators", "1")
    else:  # An arena of its own would keep memory that the budget cannot take back.
        options.enable_cpu_mem_arena = False
    # Weights stay out of the arena, where they would pin regions that could be given back.
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")
    if provider.is_reference:
        # With reuse, a dead tensor is held for a later one of its shape, which no estimate counts.
        options.enable_mem_reuse = False
    else:
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if not provider.reads_fused_operators:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    try:
        by_name = provider.add_to_session(options, provider_options, threads, callers)
        # Without enable_fallback=0, a failure now or in any later run rebuilds this on the CPU.
        session = Session(model, options, by_name, enable_fallback=0)
    except Exception as error:  # onnxruntime's errors share no base class.
        raise failures.of_opening(error, provider.name) from None
    if session.get_providers()[0] != provider.ort_name:
        raise ModelError(f"onnxruntime could not load the libraries of {provider.ort_name}")
    return session


def placement(session: Session) -> tuple[list[str], int]:
    """The operator of each node that runs on the CPU, and the number of parts on the device."""
    parts = session.get_provider_graph_assignment_info()
    on_cpu = [part for part in parts if part.ep_name == CPU.ort_name]
    return [node.op_type for part in on_cpu for node in part.get_nodes()], len(parts) - len(on_cpu)


def _run_options(arenas: str) -> ort.RunOptions:
    options = ort.RunOptions()
    options.log_severity_level = _FATAL_ONLY
    if arenas:
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", arenas)
    return options


def run(
    session: Session,
    feed: Feed,
    context: RequestContext,
    shrink: bool = False,
    arenas: str = HOST_ARENA,
    outputs: list[str] | None = None,
) -> list[Array]:
    """Run until done or cancelled. With `shrink`, these arenas then give their unused regions back."""
    options = _run_options(arenas if shrink else "")
    with context.interruptible(lambda: setattr(options, "terminate", True)):
        try:
            return list(session.run(outputs, feed, options))
        except Exception as error:  # onnxruntime's errors share no base class.
            context.check_cancelled()
            raise failures.of_run(error) from None


def shrink(session: Session, feed: Feed, arenas: str) -> None:
    """An arena can be shrunk only at the end of a run, so this starts one that is already stopped."""
    options = _run_options(arenas)
    options.terminate = True
    with suppress(Exception):
        session.run(None, feed, options)


def _tiny_convolution() -> tuple[bytes, Feed]:
    one = np.ones((1, 1, 1, 1), np.float32)
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, one.shape)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, one.shape)
    node = helper.make_node("Conv", ["x", "w"], ["y"])
    graph = helper.make_graph([node], "check", [x], [y], [numpy_helper.from_array(one, "w")])
    model = helper.make_model(
        graph, ir_version=IR_VERSION, opset_imports=[helper.make_opsetid("", OPSET)]
    )
    return model.SerializeToString(), {"x": one}


def working_provider(name: str, device_id: str | None = None) -> Provider:
    """The provider that a setting means, once it has been seen to work on this device."""
    # The check may disturb a device's run on another thread, so it is made once, before any run.
    with _checking:
        return _checked(name, device_id)


@cache
def _checked(name: str, device_id: str | None) -> Provider:
    provider = providers.resolve(name)
    if provider.is_device:
        model, feed = _tiny_convolution()
        try:
            provider = provider.for_this_device(model)
            place = {"device_id": device_id} if device_id and provider.arena_option else {}
            session = open_session(model, {}, provider, provider.defaults | place, 1)
            # A missing library of kernels shows only at the first Conv.
            if provider.runs_when_checked:
                session.run(None, feed, _run_options(""))
        except Exception as error:
            raise providers.cannot_run(provider, failures.cause(error)) from None
    return provider
