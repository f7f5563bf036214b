"""A network that reaches nothing, for benchmarks and tests: a namespace with its own loopback and one veth pair."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator

from gpunetio import Unavailable

CLONE_NEWNET = 0x40000000
NEAR, FAR = "near", "far"  # what is sent on one arrives on the other


def ip(*commands: str) -> None:
    """Runs commands of ip(8) in the calling thread's namespace."""
    if not (program := shutil.which("ip") or shutil.which("ip", path="/usr/sbin:/sbin")):
        raise Unavailable("A private network needs the program `ip`. Install it: apt install iproute2.")
    result = subprocess.run([program, "-batch", "-"], input="\n".join(commands), capture_output=True, text=True)
    if result.returncode:
        raise Unavailable(f"A private network could not be set up: {' '.join(result.stderr.split())}.")


@contextlib.contextmanager
def private_network(*, mtu: int = 1500, queues: int = 1) -> Iterator[None]:
    """Moves the calling thread there, with the threads and programs that it then starts. The pair has no addresses,
    so Linux itself sends nothing on it. /sys/class/net goes on showing the old namespace."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as home:
        if libc.unshare(CLONE_NEWNET):
            raise Unavailable(f"No network namespace can be made: {os.strerror(ctypes.get_errno())}. Run it as root.")
        try:
            shape = f"mtu {mtu} numrxqueues {queues} numtxqueues {queues}"
            ip(
                "link set lo up",
                f"link add {NEAR} {shape} type veth peer name {FAR} {shape}",
                *(f"link set {end} {change}" for change in ("addrgenmode none", "up") for end in (NEAR, FAR)),
            )
            yield
        finally:
            libc.setns(home.fileno(), CLONE_NEWNET)
