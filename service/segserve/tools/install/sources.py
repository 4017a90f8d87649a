"""The source of `segserve add`: downloading it, unpacking it, and finding the model in it."""

import hashlib
import lzma
import os
import re
import shutil
import sys
import tarfile
import zipfile
import zlib
from functools import partial
from http.client import HTTPException
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO
from urllib.parse import quote, unquote
from urllib.request import urlopen

from tqdm import tqdm

from segserve.configs import serve
from segserve.configs.names import first_file, is_like
from segserve.errors import ModelError, SetupError, quoted
from segserve.models.folder import (
    CONFIG_NAMES,
    config_file,
    has_graph,
    misnamed,
    onnx_files,
    paddle_graph,
    read_metadata,
)
from segserve.models.store import is_any_model, location_at
from segserve.models.versions import version_number
from segserve.runtime.graph import lookup
from segserve.system.files import is_link
from segserve.system.windows import storable_name
from segserve.tools.install.staging import credits_in

_ARCHIVE_ENDS = (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz")


def is_url(source: str) -> bool:
    return source.lower().startswith(("http://", "https://"))


def name_for(source: str) -> str:
    """The file's name without its endings; for model.onnx, its folder's."""
    path = PurePosixPath(
        unquote(re.split("[?#]", source)[0])
        if is_url(source)
        else Path(os.path.abspath(source)).as_posix()
    )
    while path.suffix.lower() in (*_ARCHIVE_ENDS, ".onnx"):
        path = path.with_suffix("")
    is_generic = path.name in ("model", "inference") and not os.path.isdir(source)
    return path.parent.name if is_generic and path.parent.name else path.name


def download_url(url: str, target: Path) -> Path:
    try:
        with (
            urlopen(quote(url, "%/:=&?~#+!$,;'@()*[]"), timeout=60) as reply,
            target.open("wb") as file,
            tqdm.wrapattr(reply, "read", reply.length, desc=target.name) as counted,
        ):
            total = reply.length  # Reading counts this down.
            shutil.copyfileobj(counted, file)
            if total not in (None, file.tell()):
                raise OSError(f"it ended after {file.tell()} of {total} bytes")
    except (OSError, HTTPException, ValueError) as error:
        name = url.partition("?")[0]  # The query may hold a signature.
        raise SetupError(f"cannot download {quoted(name)}: {error}") from None
    return target


def inside(folder: Path, name: str) -> Path:
    """Where a name that the source chose lies in a folder, which it may not leave."""
    member = PureWindowsPath(name)  # A Windows path splits at either slash.
    if member.anchor or ".." in member.parts:
        raise SetupError(f"the source's file {quoted(name)} leaves its folder; nothing was added")
    return folder.joinpath(*map(storable_name, member.parts))


def check_sha256(path: Path, expected: str) -> None:
    if path.is_dir():
        raise SetupError("--sha256 checks a file or a download, and this source is a folder")
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if found != expected.strip().lower():
        raise SetupError(f"the file's sha256 is {found}, not {quoted(expected)}; nothing was added")


def unpack(path: Path, folder: Path) -> bool:
    """Returns whether the file is an archive. Only plain files come out, all under `folder`."""
    with path.open("rb") as file:
        is_zip = file.read(4) == b"PK\x03\x04"
    try:
        if is_zip:
            with zipfile.ZipFile(path) as zipped:
                for entry in zipped.infolist():
                    if not entry.filename.endswith(("/", "\\")):
                        _write(zipped.open(entry), entry.filename, entry.file_size, folder)
        elif tarfile.is_tarfile(path):
            with tarfile.open(path) as tar:
                for member in tar:
                    if not member.isdir():
                        content = tar.extractfile(member) if member.isfile() else None
                        _write(content, member.name, member.size, folder)
                _read_to_the_end(tar)
    except (
        zipfile.BadZipFile,
        tarfile.TarError,
        zlib.error,
        lzma.LZMAError,
        EOFError,
        RuntimeError,
        OSError,
    ) as error:
        raise SetupError(f"the archive cannot be unpacked ({error}); get it again, whole") from None
    return folder.exists()


def _read_to_the_end(tar: tarfile.TarFile) -> None:
    """tarfile takes a cut or damaged header for the end, and stops before gzip's checksum."""
    tar.fileobj.seek(tar.offset)
    if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise tarfile.ReadError("it is cut short, or a member's header is damaged")
    for rest in iter(partial(tar.fileobj.read, 1 << 20), b""):
        if rest.strip(b"\0"):
            raise tarfile.ReadError("more follows its end, so a member's header is damaged")


def _write(content: IO[bytes] | None, name: str, size: int, folder: Path) -> None:
    if content is None:
        raise SetupError(f"the archive's member {quoted(name)} is a link; nothing was added")
    target = inside(folder, name)
    target.parent.mkdir(parents=True, exist_ok=True)
    if size > shutil.disk_usage(folder).free:
        raise SetupError(f"the archive's member {quoted(name)} is larger than the free disk space")
    with content, target.open("wb") as file:
        shutil.copyfileobj(content, file)


def model_in(root: Path) -> Path:
    visible = (
        p
        for p in sorted(root.rglob("*"))
        if not any(n.startswith((".", "__MACOSX")) for n in p.relative_to(root).parts)
    )
    folders = [root, *filter(Path.is_dir, visible)]
    found = [folder for folder in folders if is_any_model(folder) or paddle_graph(folder)]
    outermost = [folder for folder in found if not set(folder.parents) & set(found)]
    if len(outermost) == 1:
        return outermost[0]
    if outermost:
        names = ", ".join(str(folder.relative_to(root)) for folder in outermost)
        raise SetupError(f"the source holds several models ({names}); add one folder at a time")
    if any(root.rglob("*.pdparams")):
        raise SetupError(
            f"the source is a training checkpoint, not an export; in PaddleSeg, run {lookup.EXPORT}"
        )
    raise SetupError("the source holds no .onnx file and no Paddle export")


def as_served(path: Path, scratch: Path) -> Path:
    """For a model with versions, or a graph in one: links to all that a server would read for it."""
    if path.is_file() and version_number(path.absolute().parent.name) is None:
        return path
    location = location_at(path if path.is_dir() else path.absolute().parent, None)
    folder, shared = location.folder, location.shared
    if not (shared and has_graph(folder)):
        return path
    doubt = misnamed(shared, None)
    if doubt:
        raise ModelError(f"in the source, {doubt}")
    inherited = credits_in(shared)
    graphs = onnx_files(folder) if path.is_dir() else [path]
    has_metadata = len(graphs) == 1 and read_metadata(graphs[0], location.name)
    if not (config_file(folder) or has_metadata):
        configs = CONFIG_NAMES
        inherited += [p for p in shared.iterdir() if any(is_like(p.name, c) for c in configs)]
    if not first_file(folder, serve.FILES):
        inherited += filter(None, [first_file(shared, serve.FILES)])
    scratch.mkdir()
    for file in (*folder.iterdir(), *inherited):
        if file.exists() and not (scratch / file.name).exists():
            _link_or_copy(file, scratch / file.name)
    return scratch if path.is_dir() else scratch / path.name


def _link_or_copy(source: Path, target: Path) -> None:
    """Windows lets few users make links. A source's own link stays one, so that it is checked."""
    if sys.platform != "win32" or is_link(source):
        target.symlink_to(source.absolute())
    elif source.is_dir():
        shutil.copytree(source, target, symlinks=True)
    else:
        shutil.copyfile(source, target)
