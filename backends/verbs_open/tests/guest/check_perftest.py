"""`gpunetio bench write --perftest` completes a run with a stock ib_write_bw, in each role."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from . import bandwidth
from .wires import packets_on_the_wire

MESSAGES = 100
PACKETS = MESSAGES * bandwidth.SIZE // 4096


def test_a_kernel_writes_to_a_stock_server():
    before = packets_on_the_wire()
    with bandwidth.stock_server(MESSAGES) as printed:
        measured = bandwidth.ours("--connect", "rxe0", MESSAGES)
    assert printed == pytest.approx(measured, rel=0.01, abs=0.1)  # the server prints what its client tells it
    assert measured[0] == MESSAGES
    assert packets_on_the_wire() - before >= PACKETS


def test_a_stock_client_writes_to_a_listener():
    before = packets_on_the_wire()
    with ThreadPoolExecutor() as background:
        client = background.submit(bandwidth.stock_client, MESSAGES)
        printed = bandwidth.ours("--listen", "rxe1", MESSAGES)
    assert printed == pytest.approx(client.result(), rel=0.01, abs=0.1)
    assert printed[0] == MESSAGES
    assert packets_on_the_wire() - before >= PACKETS
