"""The network that network.sh makes, as the guest's tests see it."""

import contextlib
import subprocess
from pathlib import Path

# The index of each kind at both devices, and its GID at rxe0.
GIDS = {"link_local": (0, "fe80::ff:fe00:1"), "ipv4": (1, "::ffff:192.0.2.1"), "ipv6": (2, "2001:db8::1")}


def packets_on_the_wire():
    return sum(int(Path(f"/sys/class/net/wire{n}/statistics/rx_packets").read_text()) for n in (0, 1))


def link_down():
    """Takes rxe1's interface down, so that rxe0 loses its carrier."""
    return _between("ip link set wire1 down", "ip link set wire1 up")


def packets_lost():
    """Drops the IPv4 RoCE packets that reach rxe1, as a switch might. Both ports stay up."""
    rule = "priority 1 iif wire1 ipproto udp blackhole"
    return _between(f"ip rule add {rule}", f"ip rule delete {rule}")


@contextlib.contextmanager
def _between(first, last):
    subprocess.run(first.split(), check=True)
    try:
        yield
    finally:
        subprocess.run(last.split(), check=True)
