"""Log lines on stderr, as text or JSON. One event is always one line."""

import json
import logging
import os
import re
import warnings
from datetime import UTC, datetime

from segserve import tracing
from segserve.errors import printable
from segserve.settings import Settings
from segserve.system import progress

_QUOTES = re.compile(r"""["'\\]""")


class _Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = getattr(record, "fields", {}) | (tracing.log_fields.get() or {})
        if record.exc_info:
            fields["traceback"] = self.formatException(record.exc_info)
        level = record.levelname.lower()
        message = record.getMessage()
        if self._as_json:
            return json.dumps({"time": time, "level": level, "message": message, **fields})
        # Users' text must not read as more fields, nor open a quotation that swallows ours.
        if "=" in message or (fields and _QUOTES.search(message)):
            message = json.dumps(message, ensure_ascii=False)
        pairs = (f"{key}={_word(str(value))}" for key, value in fields.items())
        return printable(" ".join([time, level, message, *pairs]))


def _word(text: str) -> str:
    plain = text and not re.search(r"[\s=]", text) and not _QUOTES.search(text)
    return text if plain else json.dumps(text, ensure_ascii=False)


def configure(settings: Settings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(settings.log_format == "json"))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("segserve").setLevel(settings.log_level.upper())
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # It would quote uploads.
    # Its warnings quote clients' headers, and report each retry of an export that then fails.
    logging.getLogger("opentelemetry").setLevel(logging.ERROR)
    progress.show(settings.log_format == "text" and os.isatty(2))
    logging.captureWarnings(True)
    warnings.filterwarnings("ignore", module=r"PIL\.")  # A bad file is reported to its sender.
