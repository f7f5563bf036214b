"""Loads libfabric, and lists the ports of a provider."""

import os
import threading
from dataclasses import dataclass, field
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any

from gpunetio import Unavailable
from gpunetio.backend import LibraryError, load_library
from gpunetio_libfabric._native import ffi, lib
from gpunetio_libfabric.config import Config

INSTALL = "Install it (apt install libfabric1), or set backends.libfabric.library to its path."

_VARIABLES = {
    # Left alone, rxm would give each endpoint 64 MiB of buffers, and a completion ring so long that it looks like a
    # leak. That suits thousands of peers; ours have one.
    "FI_OFI_RXM_MSG_RX_SIZE": "128",
    "FI_UNIVERSE_SIZE": "4",
    "FI_CXI_DISABLE_HOST_REGISTER": "1",  # else closing an endpoint calls CUDA, which waits for every kernel
}
_SHM_OPTION_VERSION = 1 << 16 | 21  # from which an endpoint can keep EFA off shm by itself
_lock = threading.Lock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_versions: dict[str, str] = {}  # of the one library that is loaded, by its path


@dataclass(frozen=True)
class Port:
    provider: str  # with its layers, as in "tcp;ofi_rxm"
    domain: str
    ip: IPv4Address | IPv6Address | None
    ordered: bool  # a message never passes an earlier write
    info: Any = field(repr=False)  # its fi_info
    answers: Any = field(repr=False)  # the list that owns `info`


def last_error() -> str:
    return text(lib.gpunetio_ofi_error())


def text(string: Any) -> str:
    return str(ffi.string(string).decode(errors="replace")) if string else ""


def load(path: str) -> str:
    """Returns its version."""
    with _lock:
        if path not in _versions:
            if _versions:
                raise Unavailable(f"this process has already loaded {next(iter(_versions))}")
            lib.gpunetio_ofi_save_handlers()
            try:
                version = _bind(path)
                _start_providers(version)
            finally:
                lib.gpunetio_ofi_restore_handlers()
            _versions[path] = f"{version >> 16}.{version & 0xFFFF}"
        return _versions[path]


def _bind(path: str) -> int:
    names = [name for name, _ in ffi.typeof("gpunetio_ofi_functions").fields]
    try:
        library = load_library(path, needs=names)
    except LibraryError as error:
        raise Unavailable(f"libfabric did not load: {error.reason}") from None
    version: int = lib.gpunetio_ofi_bind(ffi.new("gpunetio_ofi_functions*", list(map(library.address, names))))
    if version < 0:
        raise Unavailable(f"libfabric did not load: {last_error()}")
    return version


def _start_providers(version: int) -> None:
    """They read their variables once, on the first fi_getinfo."""
    wanted = _VARIABLES | ({"FI_EFA_ENABLE_SHM_TRANSFER": "0"} if version < _SHM_OPTION_VERSION else {})
    ours = {name: value for name, value in wanted.items() if name not in os.environ}
    os.environ.update(ours)
    try:
        lib.gpunetio_ofi_free_list(lib.gpunetio_ofi_list(b"tcp", False, False))
    finally:
        for name in ours:
            del os.environ[name]


def ports(provider: str, config: Config) -> list[Port]:
    """Those that can serve the backend, the provider's favourite first. Listing them sends nothing."""
    for with_order in (True, False) if config.ordering == "auto" else (False,):
        if first := lib.gpunetio_ofi_list(provider.encode(), with_order, config.hmem):
            break
    else:
        return []
    answers, found = ffi.gc(first, lib.gpunetio_ofi_free_list), []
    info, port = first, ffi.new("gpunetio_ofi_port*")
    while info:
        lib.gpunetio_ofi_describe(info, port)
        ip = ip_address(text(port.ip)) if text(port.ip) else None
        found.append(Port(text(port.provider), text(port.domain), ip, with_order and bool(port.ordered), info, answers))
        info = port.next
    return found
