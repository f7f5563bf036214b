from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import Path

from gpunetio._core.checks import whole_number
from gpunetio._core.kernels.calls import CallingDevice
from gpunetio._errors import Unavailable, UsageError
from gpunetio._runtime.lifetimes import CONTROL
from gpunetio.backend import eth
from gpunetio.eth import _filters
from gpunetio.eth._receiver import Receiver
from gpunetio.eth._sender import Sender

RECEIVE_DEPTH, SEND_DEPTH = 4096, 1024
SMALLEST_MTU = 68  # IPv4's
LAST_START = 2**61  # a receiver keeps two flags in the word of its count

Numbers = int | Iterable[int | range] | None
Address = str | IPv4Address | IPv6Address | IPv4Network | IPv6Network
Macs = str | bytes | Iterable[str | bytes] | None


class Device(CallingDevice):
    """From `gpunetio.open("eth", source=...)`."""

    _calls_source = Path(__file__).with_name("calls.cu")

    def receiver(
        self,
        *,
        udp_port: Numbers = None,
        group: Address | Iterable[Address] | None = None,
        vlan: Numbers = None,
        ethertype: Numbers = None,
        source: Address | Iterable[Address] | None = None,
        mac: Macs = None,
        source_mac: Macs = None,
        everything: bool = False,
        mtu: int | None = None,
        depth: int | None = None,
        first_index: int = 0,
    ) -> Receiver:
        """Takes the packets that match every filter given, from now on; a file's, from its start.

        Each filter takes a value, a list or a range; addresses' ranges are networks, as "239.1.2.0/26". `udp_port`,
        `group` and `mac` are destinations. With no filter, a driver that takes packets away from Linux needs
        `everything=True`.

        `depth` is how many can wait or be held. `mtu` defaults to what the source carries. `first_index` starts the
        counters there, to test their wraps; it needs the capability "seeded_indices".
        """
        port = self._ports[0]
        addresses = {"group": group, "source": source, "mac": mac, "source_mac": source_mac}
        wanted = _filters.make(udp_port=udp_port, vlan=vlan, ethertype=ethertype, **addresses)
        self._check_filter(wanted, everything)
        wanted = port.driver.complete(wanted)
        depth, first_index = port.check_ring(depth, RECEIVE_DEPTH, first_index, LAST_START)
        mtu = self._check_mtu(mtu)

        def make() -> Receiver:
            for other in self._queues:
                if isinstance(other, Receiver) and not port.driver.replays and other.filter.overlaps(wanted):
                    raise UsageError(
                        f"{other._name} takes {other.filter}, and a packet could match {wanted} too. On a live source "
                        "each packet has one receiver: make the filters differ in a field, or share that receiver."
                    )
            return Receiver(self, wanted, mtu, depth, first_index)

        return self._new_queue(make)

    def sender(self, depth: int | None = None, *, mtu: int | None = None, first_index: int = 0) -> Sender:
        """A queue with room for at least `depth` frames. The other arguments are as a receiver's."""
        depth, first_index = self._ports[0].check_ring(depth, SEND_DEPTH, first_index, LAST_START)
        mtu = self._check_mtu(mtu)
        return self._new_queue(lambda: Sender(self, mtu, depth, first_index))

    def now(self) -> int:
        """In nanoseconds, on the clock of `send_at` and of live packets. `info.details["clock"]` names it."""
        with CONTROL:
            self._check_open()
            return int(self._ports[0].driver.now())

    def _check_filter(self, wanted: eth.Filter, everything: bool) -> None:
        port = self._ports[0]
        if everything and wanted != eth.Filter():
            raise UsageError(f"everything=True is for a receiver with no filter, and this has {wanted}. Give one.")
        if port.driver.diverts and not everything and wanted == eth.Filter():
            raise UsageError(
                f"With no filter, a receiver would take every packet on {self.info.nic} away from Linux, ARP and ssh "
                "included. Give a filter such as udp_port=, or pass everything=True."
            )
        if _filters.needs_sets(wanted) and "filter_sets" not in port.candidate.capabilities:
            raise Unavailable(
                f"{port.candidate.label} takes one value each of udp_port, group, vlan and ethertype, not {wanted}. "
                "Open with require=['filter_sets']."
            )

    def _check_mtu(self, mtu: int | None) -> int | None:
        if mtu is None:
            return None
        if (mtu := whole_number(mtu, "mtu")) < SMALLEST_MTU:
            raise UsageError(f"mtu must be {SMALLEST_MTU} or more, not {mtu}.")
        if mtu > (largest := self.info.limits["max_mtu"]):
            raise Unavailable(
                f"{self._ports[0].candidate.label} carries an mtu of at most {largest}, not {mtu}. Ask for less, raise "
                "the interface's own MTU, or use a udp:// source."
            )
        return mtu
