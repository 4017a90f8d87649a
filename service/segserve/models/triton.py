"""The version policy in Triton's config.pbtxt, which says which of a model's versions are served."""

import heapq
import json
import re
from collections.abc import Collection
from pathlib import Path

from segserve.errors import ModelError

FILE = "config.pbtxt"
_STRINGS_AND_COMMENTS = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|#.*""")
# Protobuf's text format takes braces or angle brackets, and the colon before them is optional.
_POLICY = re.compile(
    r"\bversion_policy\s*:?\s*[{<]\s*(?:(\w+)\s*:?\s*[{<]([^{}<>]*)[}>][\s,;]*)?[}>]"
)
_LATEST = re.compile(r"num_versions:(\d{1,18})[,;]?")
_SPECIFIC = re.compile(r"(?:versions:(?:\d{1,18}|\[[\d,]{0,9999}\])[,;]?)*")


def allowed_versions(path: Path, versions: Collection[int]) -> list[int]:
    """Return the versions that the file allows, in rising order. With no policy, that is all."""
    data = path.read_bytes()
    text = _STRINGS_AND_COMMENTS.sub(" ", data.decode(json.detect_encoding(data), "replace"))
    rising = sorted(versions)
    if not re.search(r"\bversion_policy\b", text):
        return rising
    policy = _POLICY.search(text)
    if policy:
        kind = policy[1]
        fields = "".join((policy[2] or "").split())
        if kind in (None, "all") and not fields:
            return rising
        latest = _LATEST.fullmatch(fields)
        if kind == "latest" and latest:
            return sorted(heapq.nlargest(int(latest[1]), rising))
        if kind == "specific" and _SPECIFIC.fullmatch(fields):
            listed = re.findall(r"\d+", policy[2])
            return [number for number in rising if str(number) in listed]
    raise ModelError(
        "its version_policy cannot be read; write it as in version_policy: { specific: "
        "{ versions: [1] } }, or name a version in serve.yaml"
    )
