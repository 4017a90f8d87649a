"""What is particular to OpenVINO. .ci/devices also runs the usual tests on it, by TEST_PROVIDER."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import segserve
from parts import GOLDEN, PORTRAIT
from parts.decoders import Layers
from parts.graphs import UNSCALED, Net, resize
from parts.optimizing import Label, analysed, places
from parts.pictures import agreement, clouds, encode
from segserve.runtime.optimize import optimize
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


@pytest.mark.skipif(not has_bfloat16(), reason="the processor has no bfloat16")
def test_bfloat16_does_not_round_a_bias(tmp_path):
    """The pixels are 1, and the first layer gives 200 - 200.4. Rounded, that would be 0."""
    net = Net().mix(np.eye(16, 3) * 200, [-200.4] * 16).then("Abs").mix(np.eye(2, 16) * [[0], [4]])
    folder = net.save(tmp_path, [resize(32, 32), UNSCALED])
    model = segserve.load(folder, provider="openvino", precision="bfloat16")
    result = model.segment(np.full((32, 32, 3), 255, np.uint8), output="probabilities")
    np.testing.assert_allclose(result.probabilities[1], 1 / (1 + np.exp(-4 * 0.4)), atol=0.01)


@pytest.mark.parametrize("dilation", [1, 2])
def test_winograd_gives_the_cpus_result_at_any_size(tmp_path, dilation):
    net = Layers(paddle=False)
    net.model(net.conv(net.block(net.stem(256, stride=8), 128, 3, dilation=dilation), 3))
    folder = net.net.enlarge().save(tmp_path)
    rewritten = optimize(analysed(net.net.model()), None, "openvino")
    assert places(rewritten)[Label.WINOGRAD] == 1
    ours = segserve.load(folder, provider="openvino")
    theirs = segserve.load(folder, provider="cpu", optimize=False)
    for size in ((128, 64), (203, 77)):
        first, second = (m.segment(clouds(*size), output="probabilities") for m in (ours, theirs))
        np.testing.assert_allclose(first.probabilities, second.probabilities, atol=1e-4)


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
