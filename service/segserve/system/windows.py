"""Where Windows' files differ from those of other systems, in ways that Python does not hide."""

import re
import sys
from pathlib import Path

_FORBIDDEN = re.compile(r'[<>:"|?*\x00-\x1f]|[. ]\Z')
_DEVICE = re.compile(r"(CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(COM|LPT)[1-9¹²³]) *(\.|\Z)", re.I)


def storable_name(name: str) -> str:
    """The nearest name that a file can have on this system.

    Windows takes `D:x` for a drive, `a:b` for a part of `a`, `a.` for `a`, and `nul` for a device.
    """
    if sys.platform != "win32":
        return name
    name = _FORBIDDEN.sub("_", name)
    return f"_{name}" if _DEVICE.match(name) else name


if sys.platform == "win32":
    import ctypes
    from ctypes.wintypes import HANDLE

    _kernel = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel.CreateFileW.restype = HANDLE
    _NO_HANDLE = HANDLE(-1).value
    _SHARE_ALL = 7
    _OPEN_EXISTING = 3
    _FILE_READ_ATTRIBUTES = 0x80
    _ALSO_FOLDERS = 0x02000000  # This is FILE_FLAG_BACKUP_SEMANTICS.
    _FILE_BASIC_INFO = 0
    _TICKS_TO_1970 = 116_444_736_000_000_000  # Windows counts in 100 ns, from the year 1601.

    class _BasicInfo(ctypes.Structure):
        _fields_ = (
            ("created", ctypes.c_int64),
            ("accessed", ctypes.c_int64),
            ("written", ctypes.c_int64),
            ("changed", ctypes.c_int64),
            ("attributes", ctypes.c_uint32),
        )

    def change_time_ns(path: Path) -> int:
        """What other systems call st_ctime_ns. It is constant on a drive that keeps none."""
        handle = _kernel.CreateFileW(
            str(path), _FILE_READ_ATTRIBUTES, _SHARE_ALL, None, _OPEN_EXISTING, _ALSO_FOLDERS, None
        )
        if handle == _NO_HANDLE:
            raise ctypes.WinError(ctypes.get_last_error())
        try:
            info = _BasicInfo()
            if not _kernel.GetFileInformationByHandleEx(
                HANDLE(handle), _FILE_BASIC_INFO, ctypes.byref(info), ctypes.sizeof(info)
            ):
                return 0  # Some network and cloud drives do not answer this.
        finally:
            _kernel.CloseHandle(HANDLE(handle))
        return 100 * (int(info.changed) - _TICKS_TO_1970)
