"""What segserve knows about an execution provider, and how a model is configured for one."""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import onnxruntime as ort

from segserve.errors import ModelError
from segserve.runtime.graph.lookup import Graph
from segserve.runtime.graph.weights import Weights
from segserve.settings import Precision

if TYPE_CHECKING:
    from segserve.runtime.trials import Trials

ProviderOptions = dict[str, str]


@dataclass(frozen=True)
class CompilerFailure:
    """A way in which a graph fails before the provider's compiler has taken its options."""

    sign: str
    """The call that onnxruntime's message names."""
    cause: str
    fix: str
    for_each_part: bool = False
    """Whether the call is made for each part of a graph that is split with the CPU."""


@dataclass(frozen=True)
class Provider:
    """An onnxruntime execution provider, with the options that keep its masks exact.

    A provider sets the fields that it needs, and overrides the methods whose default is wrong for it.
    """

    name: str
    ort_name: str
    wheel: str | None
    """The build of onnxruntime that has it. A plugin has None, since it loads beside any build."""
    packages: str
    """The arguments of the `pip install` that installs it."""
    needs: str = ""
    """The hardware and the drivers that it needs, in words."""
    otherwise: str = ""
    """Advice for hardware that `needs` excludes."""
    is_device: bool = False
    """Whether it runs on an accelerator, which requests use in turn, and not on the processor."""
    is_reference: bool = False
    """Whether it is onnxruntime's own kernels, with which the other providers are compared."""

    defaults: ProviderOptions = field(default_factory=dict)
    precisions: dict[Precision, ProviderOptions] = field(default_factory=dict)
    """The options for each precision that it has, beside float32."""
    refused: dict[str, str] = field(default_factory=dict)
    """Options that cannot be switched on, each with the reason."""
    process_wide: tuple[str, ...] = ()
    """Options that the first compile fixes for every model."""

    arena_option: str | None = None
    """The option that limits its memory on the device."""
    arena_name: str | None = None
    """What onnxruntime calls the device, if it can shrink the device's arena."""
    shares_arena: bool = True
    """Whether its sessions may use onnxruntime's process-wide allocators."""
    weight_copies: int = 1
    """How many times a session on the processor holds the weights."""

    has_bytes: bool = False
    """Whether it has kernels for uint8, so that pixels and labels can cross to it as bytes."""
    reads_fused_operators: bool = True
    """Whether it knows the operators of onnxruntime's own, into which nodes are fused."""
    x86_rewrites: Literal["none", "layers", "all"] = "none"
    """Which of the optimiser's rewrites for x86 pay on it. "layers" are those of whole layers."""
    least_winograd_channels: int = 0
    """With the rewrites of "layers", a narrower convolution does not get Winograd's algorithm."""

    one_caller: bool = False
    """Whether opening or closing a session would corrupt another session's run."""
    prefers_own_sessions: bool = False
    """Whether a small network runs faster with a session for each core than with a shared one."""
    max_shapes: int | None = None
    """How many input shapes a model may have, if it compiles and keeps each of them."""
    runs_when_checked: bool = True
    """Whether the check at the start may run a tiny graph on the device, or only open it."""

    compiler_failures: tuple[CompilerFailure, ...] = ()
    vendor_calls: tuple[str, ...] = ()
    """Names in the message of a failure that is the device's, and not the input's."""

    def load_libraries(self) -> None:
        """Load what its first session needs. A plugin that is not installed raises ImportError."""

    def for_this_device(self, tiny_model: bytes) -> "Provider":
        """This provider, with the defaults that only the device itself can tell."""
        return self

    def add_to_session(
        self, session: ort.SessionOptions, options: ProviderOptions, threads: int, callers: int
    ) -> list[tuple[str, ProviderOptions]]:
        """Set up a session's options, and return the `providers` argument with which it opens."""
        return [(self.ort_name, options)]

    def precision_for(self, model: Graph, asked: Precision) -> Precision:
        """The precision whose options this graph needs."""
        return asked

    def compatible_graph(self, model: Graph) -> Graph:
        """The graph without what this provider cannot run. The CPU runs it too, for comparison."""
        return model

    def device_graph(
        self, model: Graph, trials: "Trials", precision: Precision
    ) -> tuple[Graph, Weights]:
        """The graph and the weights that the device gets, after the edits that are for it alone."""
        return model, trials.weights

    def largest_exact_tensor(self, options: ProviderOptions) -> float:
        """The bytes above which a tensor is computed wrongly, with no error."""
        return math.inf

    def largest_tensor(self, options: ProviderOptions) -> float:
        """The bytes above which a tensor makes a run fail or go wrong."""
        return self.largest_exact_tensor(options)

    def device_memory(self, options: ProviderOptions) -> float:
        """The bytes that all the tensors of a run may take on the device."""
        if not self.arena_option:
            return math.inf
        return stated_limit(options, self.arena_option)

    def compiler_failure_in(self, message: str) -> CompilerFailure | None:
        return next((each for each in self.compiler_failures if each.sign in message), None)


def stated_limit(options: ProviderOptions, key: str) -> float:
    """The bytes that an option allows. One that is absent or 0 sets no limit."""
    text = options.get(key, "")
    if text.isdecimal() and int(text) > 0:
        return int(text)
    return math.inf


@dataclass(frozen=True)
class ProviderConfig:
    """Where and how a model's networks run."""

    provider: Provider
    overrides: dict[str, dict[str, Any]] = field(default_factory=dict)
    threads: int = 1
    precision: Precision = "float32"
    one_request: bool = False
    """Whether the model is loaded for a single request, which then stands for its warm-up."""

    @property
    def is_exact(self) -> bool:
        """Whether it has our defaults, which are the provider's most exact options."""
        options = {key: value for key, value in self.options().items() if key != "device_id"}
        return options == ProviderConfig(self.provider).options()

    def options(self, arena: int = 0) -> ProviderOptions:
        """Our defaults under a model's own choices. `arena` is the most device memory it should need."""
        provider = self.provider
        options = provider.defaults | provider.precisions.get(self.precision, {})
        if provider.arena_option:
            options[provider.arena_option] = str(arena)
        for key, value in self.overrides.get(provider.name, {}).items():
            options[key] = str(int(value) if isinstance(value, bool) else value)
        for key, reason in provider.refused.items():
            if options.get(key, "0").lower() not in ("0", "false"):
                raise ModelError(
                    f"provider_options: {key} cannot be used, since {reason}; leave it out"
                )
        return options
