"""Runs a batch of tasks. Each image goes through the data plane as a request of its own."""

import asyncio
import logging
import re
from functools import partial
from statistics import fmean

from starlette.requests import Request

from segserve.api.inference import call_of
from segserve.api.label_studio.files import NoAccess, TaskFiles
from segserve.api.label_studio.project import model_version
from segserve.api.label_studio.regions import Region, regions_writer
from segserve.api.label_studio.tasks import Run, Task
from segserve.api.problems import HttpError
from segserve.dataplane.call import Call
from segserve.errors import (
    BadOption,
    Busy,
    ClientGone,
    DamagedImage,
    NotAnImage,
    OverLimit,
    SegserveError,
    UnsupportedImage,
)
from segserve.formats import tensors
from segserve.imaging.io.image_file import ImageFile
from segserve.imaging.io.source import Source
from segserve.models.model import Model
from segserve.pipeline.task import SegmentRequest, open_for
from segserve.system.limits import MB

log = logging.getLogger(__name__)
_BATCH_SECONDS = 50  # Label Studio waits 100 s for a batch, and then drops all of it.
_PACE_SECONDS = 5  # Less time than this says little about the rest of a batch.
_BATCH_MB = 16
# How EXIF's entry for the orientation begins, in either byte order.
_EXIF_ORIENTATION = re.compile(b"\x01\x12\0\x03\0\0\0\x01|\x12\x01\x03\0\x01\0\0\0")


async def predict_tasks(request: Request, model: Model, tasks: list[Task]) -> list[bytes]:
    """The JSON of each task's prediction.

    A task that fails gets an entry with no `result`, which Label Studio logs and does not store.
    A batch that would be too slow or too large gets one entry, so Label Studio asks task by task.
    """
    call = call_of(request)
    most_bytes = min(_BATCH_MB, call.plane.settings.max_response_mb) * MB
    entries: list[bytes] = []
    failures: list[tuple[str, str]] = []
    size = 0
    async with TaskFiles(call.plane.settings) as files:
        for task in tasks:
            await asyncio.sleep(0)  # Tasks that are refused at once would never leave the loop.
            try:
                entry = await _predict(request, model, task, files)
            except ClientGone:
                raise
            except SegserveError as error:
                if isinstance(error, NoAccess) and len(failures) == len(entries):
                    raise
                failures.append((error.code, f"task {task.id}: {error}"))
                entry = tensors.dumps({"code": error.code, "error": failures[-1][1]})
                if len(failures) == len(tasks):
                    raise HttpError(*failures[0]) from None
                if len(tasks) > 1:
                    log.warning("%s", failures[-1][1], extra={"fields": {"request_id": call.id}})
            entries.append(entry)
            size += len(entry)
            # The reply is a second copy of its entries.
            await asyncio.to_thread(call.plane.scheduler.memory.evict_for, 2 * len(entry))
            is_held = call.plane.scheduler.try_reserve(call.context.job, 2 * len(entry))
            if len(tasks) == 1 and not is_held:
                raise Busy("other requests hold the memory that this reply needs")
            share = len(entries) / len(tasks)
            is_slow = share < 1 and call.seconds > max(_PACE_SECONDS, share * _BATCH_SECONDS)
            if is_slow or size > share * most_bytes or not is_held:
                return entries[:1]
    return entries


async def _predict(request: Request, model: Model, task: Task, files: TaskFiles) -> bytes:
    if task.refusal:
        raise BadOption(task.refusal)
    limit = call_of(request).plane.settings.max_response_mb
    regions: list[Region] = []
    for run in task.runs:
        regions += await _run(request, model, run, task.id, files)
        if sum(len(region.text) for region in regions) > limit * MB:
            raise OverLimit(
                "reply_too_large",
                f"the regions are over the limit of {limit:g} MB (max_response_mb); raise it, or "
                "set model_min_area in the labelling XML",
            )
    scores = [region.score for region in regions if region.score is not None]
    prediction = {
        "model_version": model_version(model),
        "score": round(fmean(scores), 4) if scores else None,
        "result": iter([b"[", b",".join(region.text for region in regions), b"]"]),
    }
    return b"".join(tensors.document(prediction))


async def _run(
    request: Request, model: Model, run: Run, task_id: int, files: TaskFiles
) -> list[Region]:
    whole = call_of(request)
    with Call(whole.plane, whole.id) as call:
        call.model_name = whole.model_name
        call.version = whole.version
        call.admit(0)
        context = call.context
        image = await files.fetch(run.address, task_id, call.hold_upload)

        def read() -> SegmentRequest[list[Region]]:
            source = open_for(image, run.control.options, call.plane.settings, context)
            _check_shown_upright(source)
            writer = partial(regions_writer, run)
            return SegmentRequest(model.predictor, image, run.options(source.size), writer)

        try:
            outcome = await call.run(read, until_gone=request.receive)
        except (NotAnImage, DamagedImage) as error:
            # A decoder's own words may quote the file, which this client has no right to read.
            what = "is damaged" if isinstance(error, DamagedImage) else "is not an image"
            raise type(error)(f"the file that Label Studio sent {what}; replace it") from None
    for stage, seconds in call.stage_seconds.items():
        whole.stage_seconds[stage] = whole.stage_seconds.get(stage, 0) + seconds
    return outcome.value


def _check_shown_upright(source: Source) -> None:
    """Regions lie on the image as the browser shows it, and that follows fewer tags than we do."""
    if not isinstance(source, ImageFile) or source.orientation == 1:
        return
    if source.format == "JPEG":
        is_followed = bool(_EXIF_ORIENTATION.search(source.data))
    elif source.format == "PNG":
        is_followed = bool(_EXIF_ORIENTATION.search(source.data, 0, source.data.find(b"IDAT")))
    else:
        is_followed = source.format != "WEBP"
    if not is_followed:
        raise UnsupportedImage(
            "this image is turned by a tag that Chromium ignores (XMP's, a WebP's, or one at a "
            "PNG's end), so regions would lie in the wrong place; save it upright"
        )
