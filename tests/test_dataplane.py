"""The data plane, used as a transport uses it, with no HTTP at all."""

import asyncio
import io
import threading

import numpy as np
import pytest
from PIL import Image

from parts.pictures import RED, flag, flat
from parts.registry import add_version
from parts.server import wait_for
from segserve.dataplane.call import Call
from segserve.dataplane.plane import DataPlane
from segserve.errors import Busy, Unauthorized
from segserve.formats import outputs
from segserve.models.store import Store
from segserve.options import Options
from segserve.pipeline.task import SegmentRequest
from segserve.runtime.providers import CPU
from segserve.settings import Settings


@pytest.fixture
def plane(tmp_path):
    add_version(tmp_path / "road", 1, answer=1)
    add_version(tmp_path / "road", 2, answer=0)
    settings = Settings.read(
        store=tmp_path, threads=1, max_queue=0, optimize=False, api_key="secret"
    )
    plane = DataPlane(Store.of(settings), settings, CPU)
    plane.registry.start()
    try:
        wait_for(lambda: not plane.why_unready)
        yield plane
    finally:
        plane.registry.stop()


def request_of(model, image):
    return SegmentRequest(model.predictor, image, Options(), outputs.choose)


def mask_of(outcome):
    return np.array(Image.open(io.BytesIO(outcome.value)))


def test_only_the_right_key_passes(plane):
    plane.check_key([b"other", b"secret"], "send it")
    for offered in ([], [b""], [b"secre"]):
        with pytest.raises(Unauthorized, match="missing or wrong; send it"):
            plane.check_key(offered, "send it")


def test_request_is_admitted_run_counted_and_released(plane):
    image, ids = flag()

    async def segment():
        with Call(plane, "first") as call:
            model = await call.get_model("road")
            call.admit(image.nbytes)
            await call.hold_upload(image.nbytes)
            with Call(plane, "second") as second, pytest.raises(Busy, match="queue is full"):
                second.admit(0)
            outcome = await call.run(lambda: request_of(model, image))
        call.count("stream", 200)
        return outcome

    assert np.array_equal(mask_of(asyncio.run(segment())), ids)
    metrics = plane.metrics.text().decode()
    assert 'segserve_requests_total{model="road",route="stream",status="200"} 1.0' in metrics
    assert 'segserve_request_seconds_count{model="road"} 1.0' in metrics
    assert plane.scheduler.memory.reserved == 0


def test_version_that_the_body_names_is_loaded_for_it(plane):
    with Call(plane, "id") as call:
        call.admit(0)
        outcome = asyncio.run(
            call.run(lambda: call.request_for("road@1", 0, lambda m: request_of(m, flat(RED))))
        )
    assert call.version == 1
    assert (mask_of(outcome) == 1).all()


def test_work_is_cancelled_with_the_coroutine_that_waits_for_it(plane):
    resume = threading.Event()

    async def abandon():
        with Call(plane, "id") as call:
            model = await call.get_model("road")
            call.admit(0)

            def read():
                resume.wait(60)
                return request_of(model, flat(RED))

            with pytest.raises(TimeoutError):
                await asyncio.wait_for(call.run(read), 0.01)
        return call

    call = asyncio.run(abandon())
    resume.set()
    wait_for(lambda: plane.scheduler.unfinished == 0)
    assert call.timeline.seconds["infer"] == 0
    assert plane.scheduler.memory.reserved == 0
