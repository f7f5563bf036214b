"""libpcap, found at run time, as a table of functions for the native reader and writer."""

import ctypes
import functools
from typing import Any

from gpunetio import Unavailable
from gpunetio_eth._native import ffi

SONAMES = ("libpcap.so.1", "libpcap.so.0.8")  # the second is Debian's name for the same library
REMEDY = "Install libpcap 1.5 or later: `apt install libpcap0.8` or `dnf install libpcap`."


def load() -> Any:
    """A gpunetio_eth_libpcap, which lasts as long as the process."""
    return _load(SONAMES)


def version() -> str:
    return text(load().pcap_lib_version())


def text(characters: Any) -> str:
    return bytes(ffi.string(characters)).decode(errors="replace")


@functools.cache
def _load(sonames: tuple[str, ...]) -> Any:
    reasons = []
    for soname in sonames:
        try:
            return _table(ctypes.CDLL(soname))
        except (OSError, AttributeError) as error:
            reasons.append(str(error))
    raise Unavailable(f"Capture files need libpcap, which did not load ({reasons[0]}). {REMEDY}")


def _table(library: ctypes.CDLL) -> Any:
    table = ffi.new("gpunetio_eth_libpcap*")
    for name, field in ffi.typeof("gpunetio_eth_libpcap").fields:
        setattr(table, name, ffi.cast(field.type, ctypes.cast(library[name], ctypes.c_void_p).value))
    return table
