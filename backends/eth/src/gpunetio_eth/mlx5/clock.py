"""The NIC's clock, which is its PTP hardware clock: read by the host, and published for kernels.

In real-time mode the NIC keeps that clock itself, and stamps CQEs with it. Otherwise Linux makes it by scaling the
NIC's free-running cycles. Linux goes on scaling them in real-time mode too, but the two can part."""

import contextlib
import errno
import os
import time

from gpunetio import Unavailable
from gpunetio.backend import Poller
from gpunetio_eth import interfaces
from gpunetio_eth._native import ffi, lib
from gpunetio_eth.host.native import address_of, function
from gpunetio_eth.sources import Interface
from gpunetio_verbs_open.mlx5 import Nic, library

BUSY_TRIES = 100
STAMPS = {
    "cycles": lib.GPUNETIO_ETH_MLX5_CYCLES,
    "real_time": lib.GPUNETIO_ETH_MLX5_REAL_TIME,
    "none": lib.GPUNETIO_ETH_MLX5_NO_STAMPS,
}


class Clock:
    """`offered` is the formats in which the NIC can stamp CQEs, and `stamps` the one that agrees with `now`, or "none".
    `shortfall` says why that is not the PTP clock, if it is not.

    Queues that use its `memory` keep it, since kernels may read it after the NIC has closed."""

    def __init__(self, nic: Nic, interface: Interface, offered: set[str], undo: contextlib.ExitStack) -> None:
        scales_bytes = ffi.sizeof("gpunetio_eth_mlx5_scales")
        self.memory = nic.executor.allocate(scales_bytes + ffi.sizeof("gpunetio_eth_clock"), "host")
        self.scales, self.page = self.memory.address, self.memory.address + scales_bytes
        self.native = ffi.new("gpunetio_eth_mlx5_clock*", {"scales": self.scales, "page": self.page})
        self.name, self.shortfall = f"the PTP hardware clock of {interface.name}", ""
        self.stamps = self._choose(nic, interface, offered, undo)
        self.cqe_format = "real_time" if self.stamps == "real_time" or "cycles" not in offered else "cycles"
        self.now()
        lib.gpunetio_eth_mlx5_tick(self.native)
        tick = address_of(function("gpunetio_eth_mlx5_tick"))
        undo.callback(Poller(nic.thread, context=address_of(self.native), poll=tick).close)

    def now(self) -> int:
        ns = ffi.new("uint64_t*")
        for _ in range(BUSY_TRIES):
            if (error := lib.gpunetio_eth_mlx5_now(self.native, ns)) != errno.EBUSY:
                break
            time.sleep(0.001)  # Linux is rewriting the clock's scale
        if error:
            raise Unavailable(f"The NIC's clock cannot be read: {os.strerror(error)}. See the kernel's log (dmesg).")
        return int(ns[0])

    def _choose(self, nic: Nic, interface: Interface, offered: set[str], undo: contextlib.ExitStack) -> str:
        declared, verbs, native = library.declarations(), library.load("verbs"), self.native
        read_cycles = library.later_verbs(nic.context).query_rt_values
        read_scale = library.load("mlx5").mlx5dv_get_clock_info
        native.context, native.clock_id = library.address_of(nic.context), time.CLOCK_REALTIME
        has_scale = read_scale(nic.context, declared.new("struct mlx5dv_clock_info*")) in (0, errno.EBUSY)
        # Linux withholds the page of the cycles where pages are larger than 4 KiB.
        asked = declared.new("struct ibv_values_ex*", {"comp_mask": verbs.IBV_VALUES_MASK_RAW_CLOCK})
        has_cycles = "cycles" in offered and has_scale and not read_cycles(nic.context, asked)

        if "real_time" in offered or not has_cycles:
            try:
                if "real_time" not in offered and not has_scale:
                    raise Unavailable("Linux gives no scale for the NIC's stamps. Enable CONFIG_PTP_1588_CLOCK.")
                native.clock_id = interfaces.open_ptp_clock(interface, undo)
            except Unavailable as error:
                self.name = (
                    "Linux's copy of the NIC's clock, which may drift from it" if has_cycles else "CLOCK_REALTIME"
                )
                unstamped = "" if has_cycles else ", and a packet's is when a kernel takes it"
                self.shortfall = f"times are on {self.name}{unstamped}. {error}"
                if not has_cycles:
                    return "none"
            else:
                if "real_time" in offered:
                    return "real_time"
        native.read_scale = library.address_of(read_scale)
        native.read_cycles = library.address_of(read_cycles) if has_cycles else 0
        return "cycles"
