"""Proves that a card waits for a time, on the clock that `now` reads. Nothing goes on the wire."""

import contextlib
import struct
import time

from gpunetio import Unavailable
from gpunetio.backend import QueueRequest
from gpunetio_eth._native import lib
from gpunetio_eth.mlx5.clock import Clock
from gpunetio_eth.mlx5.pair import RawPair
from gpunetio_eth.mlx5.sender import assist_for
from gpunetio_verbs_open._native import lib as formats
from gpunetio_verbs_open.verbs import library
from gpunetio_verbs_open.verbs.card import Card

SECOND = 10**9
WAIT_NS, SLACK_NS = 5_000_000, 1_000_000
PATIENCE = 2.0
REMEDY = "timing = 'card' takes a ConnectX-7 or later with REAL_TIME_CLOCK_ENABLE=1 in mlxconfig. Set timing to 'auto'."


def prove_card_keeps_time(card: Card, clock: Clock) -> None:
    about = library.declarations().new("struct mlx5dv_context*")
    library.check(library.load("mlx5").mlx5dv_query_device(card.context, about), "Querying the card")
    if not about.flags & library.load("verbs").MLX5DV_CONTEXT_FLAGS_REAL_TIME_TS:
        raise Unavailable(f"The card has no real-time clock. {REMEDY}")

    with contextlib.ExitStack() as undo:
        request = QueueRequest.for_trial(card.executor)
        pair = RawPair(card, request, "send", formats.GPUNETIO_MLX5_MIN_DEPTH, undo, real_time=True)
        due = clock.now() + WAIT_NS
        entry = _wait_entry(pair.native.qp_num, due)
        pair.view("entries", "u1")[: len(entry)] = list(entry)
        formats.gpunetio_mlx5_ring(assist_for(pair), 0, 1)
        deadline = time.monotonic() + PATIENCE
        while not pair.completed_from(0):
            completions = pair.address("completions")
            if formats.gpunetio_mlx5_first_error(completions, completions, pair.depth):
                raise Unavailable(f"The card refused to wait for a time. {REMEDY}")
            if time.monotonic() > deadline:
                raise Unavailable(f"The card's real-time clock is behind its PTP clock. {REMEDY}")
            time.sleep(0.001)
        seconds, ns = divmod(int(pair.completions["stamp"][0]), 2**32)
        if not due - SLACK_NS <= seconds * SECOND + ns <= clock.now() + SLACK_NS:
            raise Unavailable(f"The card did not wait for the time on its PTP clock. {REMEDY}")


def _wait_entry(queue_number: int, ns: int) -> bytes:
    opcode = lib.GPUNETIO_ETH_MLX5_WAIT_ON_TIME << 24 | formats.GPUNETIO_MLX5_WAIT
    control = struct.pack(">III4x", opcode, queue_number << 8 | 3, formats.GPUNETIO_MLX5_WANT_COMPLETION)
    return control + struct.pack(">I12xIIq", lib.GPUNETIO_ETH_MLX5_WAIT_SMALLER, *divmod(ns, SECOND), -1)
