"""Keeps a program on the interface for as long as the device has receivers. It hangs on a BPF link, which Linux
takes down when the process ends, however it ends."""

import contextlib
import errno
import os
from collections.abc import Callable, Mapping

from gpunetio import Unavailable
from gpunetio.backend import HostThread, Poller, eth
from gpunetio_eth._native import ffi, lib
from gpunetio_eth.host.native import address_of, function
from gpunetio_eth.sources import Interface
from gpunetio_eth.xdp import libbpf, parsing, program
from gpunetio_eth.xdp.config import Mode
from gpunetio_eth.xdp.failures import explained
from gpunetio_eth.xdp.pages import Pages

MAX_RECEIVERS = 256
FRAGMENTED_DATAGRAMS = 16384  # whose ports are remembered
NO_NATIVE_MODE = (errno.EOPNOTSUPP, errno.EINVAL, errno.ERANGE, errno.ENOMEM, errno.ENOSPC)  # as drivers put it


class Steering:
    """`queues` is one more than the last queue that is bound. `attached` hears which mode each attachment got."""

    def __init__(
        self,
        interface: Interface,
        queues: int,
        mode: Mode,
        multi_buffer: bool,
        thread: HostThread,
        attached: Callable[[str], None],
    ) -> None:
        self._interface = interface
        self._mode = mode
        self._multi_buffer = multi_buffer
        self._attached = attached
        self._rules: dict[int, program.Rule] = {}
        self._link: int | None = None
        self._process = os.getpid()
        with contextlib.ExitStack() as undo, explained("The XDP program's maps cannot be made"):

            def create(kind: int, value_bytes: int, entries: int, **options: int) -> int:
                undo.callback(os.close, made := libbpf.create_map(kind, value_bytes, entries, **options))
                return made

            nbytes = program.counts_offset(MAX_RECEIVERS)
            shared = create(libbpf.ARRAY, nbytes, 1, flags=libbpf.MAPPABLE)
            ports = create(libbpf.LRU_HASH, 4, FRAGMENTED_DATAGRAMS, key_bytes=parsing.DATAGRAM_BYTES)
            self._maps = program.Maps(create(libbpf.XSKMAP, 4, MAX_RECEIVERS * queues), queues, shared, ports)
            self._barrier = create(libbpf.ARRAY_OF_MAPS, 4, 1, inner_map=shared)
            pages = undo.enter_context(contextlib.closing(Pages(nbytes, shared)))
            self._shared = ffi.buffer(ffi.cast("char*", pages.address), nbytes)

            clock, follow = pages.address + program.CLOCK_OFFSET, address_of(function("gpunetio_xdp_follow_clock"))
            lib.gpunetio_xdp_follow_clock(ffi.cast("void*", clock))
            undo.callback(Poller(thread, context=clock, poll=follow).close)
            self.close = undo.pop_all().close

    def add(self, wanted: eth.Filter, longest: int, sockets: Mapping[int, int]) -> int:
        """Sends matching frames to the socket that `sockets` gives for their queue. Returns the rule's slot."""
        slot = next((free for free in range(MAX_RECEIVERS) if free not in self._rules), None)
        if slot is None:
            raise Unavailable(f"The xdp driver takes {MAX_RECEIVERS} receivers at most. Close one, or share one.")
        program.COUNTS.pack_into(self._shared, program.counts_offset(slot), 0, 0)
        rules = self._rules | {slot: program.Rule(slot, wanted, longest)}
        with explained(f"Packets on {self._interface.name} cannot be steered"):
            for queue, descriptor in sockets.items():  # a socket leaves the map by itself when it closes
                libbpf.put_descriptor(self._maps.sockets, slot * self._maps.queues + queue, descriptor)
            self._install(rules)
        self._rules = rules
        return slot

    def remove(self, slot: int) -> None:
        """No packet is on its way to the slot's sockets once this returns."""
        del self._rules[slot]
        if self._process != os.getpid():  # a forked child shares the link with its parent
            return
        with explained(f"The XDP program on {self._interface.name} cannot be changed"):
            try:
                self._install(self._rules)
            except OSError as error:
                if error.errno != errno.ENOLINK:  # the interface has gone, and the program with it
                    raise
            # An update to a map of maps returns only when every program that was running has ended.
            libbpf.put_descriptor(self._barrier, 0, self._maps.shared)

    def counts(self, slot: int) -> tuple[int, int]:
        """Of frames that were too long, and of those that reached no socket, as on a queue that is not bound."""
        too_long, missed = program.COUNTS.unpack_from(self._shared, program.counts_offset(slot))
        return too_long, missed

    def _install(self, rules: Mapping[int, program.Rule]) -> None:
        with contextlib.ExitStack() as afterwards:
            if rules:
                code = program.build([*rules.values()], self._maps, self._multi_buffer)
                afterwards.callback(
                    os.close, loaded := libbpf.load_program(code, libbpf.XDP_HAS_FRAGS * self._multi_buffer)
                )
                if self._link is None:
                    self._link = self._attach(loaded)
                else:
                    libbpf.replace(self._link, loaded)
            elif self._link is not None:
                link, self._link = self._link, None
                afterwards.callback(os.close, link)
                libbpf.detach(link)  # closing would not do, if a forked child has it too

    def _attach(self, loaded: int) -> int:
        name = self._interface.name
        taken = (
            f"It has another, which `ip link show {name}` names. End the program that attached it, or remove it with "
            f"`ip link set {name} xdp off` (or xdpgeneric off)."
        )
        remedies = {errno.EBUSY: taken, errno.EEXIST: taken}
        if self._mode == "native":
            generic = "Its driver has no native XDP, or none at this MTU. Set [backends.eth.xdp] mode to 'auto'."
            remedies |= dict.fromkeys(NO_NATIVE_MODE, generic)
        mode = "generic" if self._mode == "generic" else "native"
        with explained(f"An XDP program cannot be attached to {name}", remedies):
            try:
                link = libbpf.attach(loaded, self._interface.index, mode)
            except OSError as error:
                if self._mode != "auto" or error.errno not in NO_NATIVE_MODE:
                    raise
                link = libbpf.attach(loaded, self._interface.index, mode := "generic")
        self._attached(mode)
        return link
