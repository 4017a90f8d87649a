"""What is particular to OpenVINO. .ci/devices also runs the usual tests on it, by TEST_PROVIDER."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import segserve
from parts import GOLDEN, PORTRAIT
from parts.pictures import agreement, clouds, encode
from segserve.system.limits import has_bfloat16

pytestmark = pytest.mark.devices
PHOTO = (PORTRAIT / "astronaut.jpg").read_bytes()
OPENVINO = ("--provider", "openvino")


def probabilities(**settings):
    return segserve.load(PORTRAIT, **settings).segment(PHOTO, output="probabilities").probabilities


def test_it_computes_in_float32_unless_asked():
    np.testing.assert_allclose(
        probabilities(provider="openvino"), probabilities(provider="cpu"), atol=1e-3
    )


def test_bfloat16_is_used_where_the_processor_has_it_and_refused_elsewhere():
    if not has_bfloat16():
        with pytest.raises(segserve.SegserveError, match="bfloat16"):
            probabilities(provider="openvino", precision="bfloat16")
        return
    ours, exact = (
        probabilities(provider="openvino", precision="bfloat16"),
        probabilities(provider="cpu"),
    )
    assert np.abs(ours - exact).max() > 1e-3 and agreement(ours.argmax(0), exact.argmax(0)) >= 0.995


def test_result_that_differs_from_the_cpus_fails_the_load(monkeypatch):
    """The provider is made to compute another graph than the one that it is given."""
    from segserve.runtime import session

    run = session.run

    def mirrored(opened, *arguments, **options):
        outputs = run(opened, *arguments, **options)
        return (
            [x[..., ::-1, ::-1, :] for x in outputs]
            if "OpenVINO" in opened.get_providers()[0]
            else outputs
        )

    monkeypatch.setattr(session, "run", mirrored)
    with pytest.raises(segserve.SegserveError, match="another result than the CPU"):
        segserve.load(PORTRAIT, provider="openvino")


def test_it_keeps_to_the_threads(serve):
    server = serve(PORTRAIT, "--threads", 1, *OPENVINO)
    start, busy = time.monotonic(), server.cpu_seconds
    with ThreadPoolExecutor(4) as pool:
        assert all(reply.status_code == 200 for reply in pool.map(server.segment, [PHOTO] * 100))
    assert server.cpu_seconds - busy < 1.4 * (time.monotonic() - start)


def test_memory_levels_off_over_many_sizes(serve):
    server, peaks = serve(GOLDEN / "models/argmax_dynamic", *OPENVINO), []
    for index, size in enumerate(np.random.default_rng(0).integers(64, 400, (300, 2)).tolist(), 1):
        assert server.segment(encode(clouds(*size), "JPEG")).status_code == 200
        peaks += [server.peak_mb] * (index % 100 == 0)
    assert peaks[-1] < 1.15 * peaks[0]
