"""Finds a WAIT WQE at which a NIC waits for a time, on the clock that `now` reads. Nothing goes on the wire."""

import contextlib
import struct
import time

from gpunetio import Unavailable
from gpunetio.backend import QueueRequest
from gpunetio_eth._native import lib
from gpunetio_eth.mlx5.context import Mlx5Context
from gpunetio_eth.mlx5.rings import Rings
from gpunetio_verbs_open.mlx5 import formats

SECOND = 10**9
WAIT_NS, SLACK_NS = 20_000_000, lib.GPUNETIO_ETH_MLX5_NIC_PRECISION_NS
PATIENCE = 2.0
# Each condition's mask of the bits to compare. DPDK sends the second, which needs a host thread for distant times.
MASKS = {
    lib.GPUNETIO_ETH_MLX5_WAIT_SMALLER: 2**64 - 1,
    lib.GPUNETIO_ETH_MLX5_WAIT_CYCLIC: (lib.GPUNETIO_ETH_MLX5_CYCLE_SECONDS << 32) - 1,
}
REMEDY = "timing = 'card' takes a ConnectX-7 or later with REAL_TIME_CLOCK_ENABLE=1 in mlxconfig. Set timing to 'auto'."


def find_wait_condition(device: Mlx5Context) -> int:
    if device.clock.shortfall:
        raise Unavailable(f"The NIC cannot wait for a time while {device.clock.shortfall} Or set timing to 'auto'.")
    if device.clock.stamps != "real_time":
        raise Unavailable(f"The NIC has no real-time clock. {REMEDY}")
    faults: dict[str, None] = {}
    for condition in MASKS:
        if not (fault := _try(device, condition)):
            return int(condition)
        faults[fault] = None
    raise Unavailable(f"The NIC {', and '.join(faults)}. {REMEDY}")


def _try(device: Mlx5Context, condition: int) -> str:
    """What the NIC did wrong, if anything."""
    with QueueRequest.for_trial(device.executor) as request, contextlib.ExitStack() as undo:
        rings = Rings(request, "send", formats.MIN_DEPTH, "host", "host")
        sq = device.queues.sending(rings, "real_time", request.report, undo)
        due = device.clock.now() + WAIT_NS
        rings.write("wqes", _wait_wqe(sq.number, condition, due))
        formats.CpuRinger(record=rings.record, register=sq.register, number=sq.number).ring(1)
        deadline = time.monotonic() + PATIENCE
        while not rings.completed_from(0):
            if rings.first_error():
                return "refused to wait for a time"
            if time.monotonic() > deadline:
                return "went on waiting after the time on its PTP clock"
            time.sleep(0.001)
        seconds, ns = divmod(int(rings.cqes()["stamp"][0]), 2**32)
        on_time = due - SLACK_NS <= seconds * SECOND + ns <= device.clock.now() + SLACK_NS
        return "" if on_time else "did not wait for the time on its PTP clock"


def _wait_wqe(queue_number: int, condition: int, ns: int) -> bytes:
    opcode = lib.GPUNETIO_ETH_MLX5_WAIT_ON_TIME << 24 | formats.OPCODE_WAIT
    control = struct.pack(">III4x", opcode, queue_number << 8 | 3, formats.WANT_CQE)
    return control + struct.pack(">I12xIIQ", condition, *divmod(ns, SECOND), MASKS[condition])
