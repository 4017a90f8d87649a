"""Whether a file is a video, and whether it is whole, judged from its bytes alone."""

import os
import re
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

from segserve.errors import DamagedImage, NotAnImage
from segserve.imaging.io.formats import HEADER_BYTES, container_of, format_of

_SUFFIXES = ".3gp .avi .flv .m2ts .m4v .mkv .mov .mp4 .mpeg .mpg .mts .ogv .webm .wmv"
_MP4_CONTENT = (b"moov", b"moof", b"mdat")
_AVI_PARENTS = (b"AVI ", b"AVIX", b"movi", b"rec ")
_OVERWRITTEN = "a part of it is overwritten"
_SEGMENT = 0x18538067
_CLUSTER = 0x1F43B675


def require_extra() -> None:
    if find_spec("av") is None:
        raise NotAnImage(
            "the file is a video, which needs the video extra; install it: pip install '.[video]' "
            "(in segserve's checkout)"
        )


def is_video(file: bytes | Path) -> bool:
    """A file's bytes decide. Its name counts where they say nothing, so that its fault is reported."""
    if isinstance(file, bytes):
        return container_of(file) is not None
    start = _start_of(file)
    if container_of(start):
        return True
    try:
        format_of(start)
    except NotAnImage:
        return has_video_suffix(file)
    return False


def looks_like_video(path: Path) -> bool:
    """For a folder's files, where sound and raw photos come in the same containers as videos."""
    if path.exists() and not path.is_file():
        return False
    return has_video_suffix(path) or (path.suffix.lower() in ("", ".ts") and is_video(path))


def has_video_suffix(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES.split()


def _start_of(path: Path) -> bytes:
    try:
        if not path.is_file():  # A pipe can be read only once.
            return b""
        with path.open("rb") as file:
            return file.read(HEADER_BYTES)
    except OSError:
        return b""


def damaged(cause: str) -> DamagedImage:
    return DamagedImage(f"the video is damaged: {cause}; copy or export it again")


def check_whole(file: BinaryIO, container: str, check_cancelled: Callable[[], None]) -> None:
    """Follow the lengths of a file's parts to its end. FFmpeg takes a cut for the end of the video."""
    size = file.seek(0, os.SEEK_END)
    if container == "mpegts":
        _check_packets(file, size, check_cancelled)
        return
    step_of = {"mp4": _mp4_step, "matroska": _matroska_step, "avi": _avi_step}[container]
    position = 0
    in_fragments = False
    while position < size:
        check_cancelled()
        file.seek(position)
        header = file.read(16)
        step = step_of(header, size - position)
        # No index lists an MP4's fragments, so FFmpeg would not miss one.
        if in_fragments and not _is_name(header[4:8]):
            raise damaged(_OVERWRITTEN)
        if step is None:
            return
        if position + step > size:
            raise damaged("it is cut short")
        if container == "avi":
            _check_chunks(file, position, position + step, check_cancelled)
        elif container == "mp4" and header[4:8] == b"moof":
            _check_fragment(file, position, position + step, check_cancelled)
            in_fragments = True
        elif header[4:8] == b"mfra":
            in_fragments = False
        position += step


def _is_name(code: bytes) -> bool:
    return re.fullmatch(rb"[ -~]{4}", code) is not None


def _check_packets(file: BinaryIO, size: int, check_cancelled: Callable[[], None]) -> None:
    """Each packet of an MPEG-TS starts with a G, which a camera puts after four bytes of its own."""
    file.seek(0)
    first, packet_bytes = (0, 188) if file.read(1) == b"G" else (4, 192)
    if size % packet_bytes:
        raise damaged("it is cut short")
    file.seek(0)
    while file.tell() < size:
        check_cancelled()
        marks = file.read(4096 * packet_bytes)[first::packet_bytes]
        if set(marks) != set(b"G"):
            raise damaged(_OVERWRITTEN)


def _check_fragment(
    file: BinaryIO, position: int, end: int, check_cancelled: Callable[[], None]
) -> None:
    """Follow the boxes in an MP4's fragment, which list its frames."""
    while position < end:
        check_cancelled()
        file.seek(position)
        header = file.read(16)
        step = _mp4_step(header, end - position)
        if step is None or not _is_name(header[4:8]):
            raise damaged(_OVERWRITTEN)
        position += 8 if header[4:8] in (b"moof", b"traf") else step


def _check_chunks(
    file: BinaryIO, position: int, end: int, check_cancelled: Callable[[], None]
) -> None:
    """Follow an AVI's chunks up to its index. FFmpeg would pass over a lost frame in silence."""
    while position + 8 <= end:
        check_cancelled()
        file.seek(position)
        header = file.read(12)
        if header.startswith(b"idx1"):
            return
        if not _is_name(header[:4]):
            raise damaged(_OVERWRITTEN)
        length = int.from_bytes(header[4:8], "little")
        holds_frames = header[:4] in (b"RIFF", b"LIST") and header[8:] in _AVI_PARENTS
        position += 12 if holds_frames else 8 + length + length % 2


def _mp4_step(header: bytes, left: int) -> int | None:
    """The bytes to the next box, or None where the boxes end. Some phones add data of their own."""
    length = int.from_bytes(header[:4])
    if length == 1:
        length = int.from_bytes(header[8:16])
    if length < 8 or (length > left and header[4:8] not in _MP4_CONTENT):
        return None
    return length


def _avi_step(header: bytes, left: int) -> int | None:
    if not header.startswith(b"RIFF"):
        return None
    return left if is_piped_avi(header) else 8 + int.from_bytes(header[4:8], "little")


def is_piped_avi(header: bytes) -> bool:
    """An AVI that was written to a pipe has placeholders for its length and its number of frames."""
    return header[:8] in (b"RIFF\0\0\0\0", b"RIFF\xff\xff\xff\xff")


def _matroska_step(header: bytes, left: int) -> int:
    """The bytes to the next element, which is the first child of a segment or a cluster."""
    header = header.ljust(16, b"\xff")
    id_bytes = 9 - header[0].bit_length()
    length_bytes = 9 - header[id_bytes].bit_length()
    if id_bytes > 4 or length_bytes > 8:
        raise damaged(_OVERWRITTEN)
    header_bytes = id_bytes + length_bytes
    unknown = (1 << (7 * length_bytes)) - 1  # A live recording gives this for a length.
    length = int.from_bytes(header[id_bytes:header_bytes]) & unknown
    is_parent = int.from_bytes(header[:id_bytes]) in (_SEGMENT, _CLUSTER)
    if is_parent and (length == unknown or header_bytes + length <= left):
        return header_bytes
    return header_bytes + length
