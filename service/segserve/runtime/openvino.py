"""The options of OpenVINO's provider, which takes the plugin's own as JSON."""

import json

_CACHED_SHAPES = "64"  # The default keeps the kernels of thousands of input sizes.


def provider_options(options: dict[str, str], threads: int, streams: int) -> dict[str, str]:
    """Keys in capitals are the CPU plugin's properties. `streams` runs may go on at once."""
    properties = {
        "INFERENCE_NUM_THREADS": str(threads * streams),
        "NUM_STREAMS": str(streams),
        "ENABLE_CPU_PINNING": "NO",
        "CPU_RUNTIME_CACHE_CAPACITY": _CACHED_SHAPES,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": "0",
    } | {key: value for key, value in options.items() if key.isupper()}
    own = {key: value for key, value in options.items() if not key.isupper()}
    counts = {"num_of_threads": str(threads * streams), "num_streams": str(streams)}
    return counts | {"load_config": json.dumps({"CPU": properties})} | own
