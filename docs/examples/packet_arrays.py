"""Sends an array as numbered datagrams over loopback, and takes it back as blocks. Then the same as batches."""

import socket

import numpy

import gpunetio
from gpunetio import eth

with socket.socket(type=socket.SOCK_DGRAM) as probe:
    probe.bind(("127.0.0.1", 0))
    url = f"udp://127.0.0.1:{probe.getsockname()[1]}"

with gpunetio.open("eth", source=url) as dev:
    rx, tx, flow = dev.receiver(), dev.sender(), eth.Flow("127.0.0.1:1", "127.0.0.1:2")
    samples = dev.xp.arange(64 * 256, dtype="float32").reshape(64, 256)

    assembler = eth.Assembler(rx, packets=16, payload_bytes=1024, header_bytes=8, sequence=(0, ">u8"))
    tx.send_array(flow, samples, payload_bytes=1024, headers=numpy.arange(64, dtype=">u8"), rate=10e6).wait()
    rx.stop()
    for block in assembler:
        rows = block.data.view("float32")  # [16, 256], on the GPU if there is one
        assert block.present.all()
        assert (rows == samples[16 * block.index :][:16]).all()
    print(assembler.stats())
    assert assembler.stats().placed == 64

    rx.reset()
    tx.send_array(flow, samples, payload_bytes=1000, rate=10e6).wait()
    rx.stop()
    total = 0
    for batch in rx.batches(packets=50, linger=0.01):
        total += int(batch.sizes.sum())  # and batch.payloads, batch.times
    assert total == samples.nbytes
