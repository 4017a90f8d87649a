"""onnxruntime's own kernels for the processor, which every build of it has."""

from segserve.runtime.providers.provider import Provider

PROVIDER = Provider(
    name="cpu",
    ort_name="CPUExecutionProvider",
    wheel="onnxruntime",
    packages="onnxruntime",
    is_reference=True,
    x86_rewrites="all",
)
