"""Linux's refusals, in words with remedies."""

import contextlib
import errno
from collections.abc import Iterator, Mapping

from gpunetio import Unavailable

PRIVILEGE = (
    "Run it as root, or with CAP_NET_RAW, CAP_NET_ADMIN, CAP_BPF, CAP_PERFMON and CAP_IPC_LOCK. "
    "A udp:// source needs no privilege."
)
_GONE = "Check that `ip link` still shows the interface, and open the device again."
_FILES = "Raise the limit on open files (ulimit -n): each receiver has a socket for each of the interface's queues."
_REMEDIES = {
    errno.EPERM: PRIVILEGE,
    errno.EACCES: PRIVILEGE,
    errno.ENODEV: _GONE,
    errno.ENXIO: _GONE,
    errno.EBADF: _GONE,
    errno.ENOLINK: _GONE,
    errno.EMFILE: _FILES,
    errno.ENOMEM: "Lower [backends.eth.xdp] frames, or free some memory.",
}


@contextlib.contextmanager
def explained(what: str, remedies: Mapping[int, str] | None = None) -> Iterator[None]:
    """Turns an OSError into Unavailable. `what` says what failed, and `remedies` add to the usual ones by errno."""
    try:
        yield
    except OSError as error:
        remedy = {**_REMEDIES, **(remedies or {})}.get(error.errno or 0, "The xdp driver needs Linux 5.10 or later.")
        raise Unavailable(f"{what}: {error.strerror}. {remedy}") from None
