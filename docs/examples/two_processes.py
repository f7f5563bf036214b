"""A kernel in one process writes into another, which needs no kernel of its own. A pipe carries the set-up."""

import multiprocessing

import numpy

import gpunetio

SOURCE = r"""
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

extern "C" __global__ void deliver(rdma::Queue q, rdma::Remote dst, Buffer src, rdma::RemoteSignal done) {
    q.wait(q.put_signal(dst, src, src.size(), done));
}
"""
VALUES = numpy.arange(1_000_000, dtype="float32")


def sender(pipe):
    with gpunetio.open("rdma") as dev:
        queue = dev.queue()
        pipe.send_bytes(queue.address)
        queue.connect(pipe.recv_bytes())
        inbox, done = dev.attach(pipe.recv_bytes()), dev.attach(pipe.recv_bytes())
        gpunetio.compile(SOURCE, dev).deliver(1, 1, (queue, inbox, dev.register(VALUES), done)).wait()


if __name__ == "__main__":
    processes = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
    here, there = processes.Pipe()
    child = processes.Process(target=sender, args=(there,))
    child.start()
    there.close()

    with gpunetio.open("rdma") as dev:
        queue, inbox, done = dev.queue(), dev.alloc(VALUES.shape, "float32"), dev.signals(1)
        queue.connect(here.recv_bytes())
        for message in (queue.address, inbox.descriptor, done.descriptor):
            here.send_bytes(message)
        done.wait(0, at_least=1)
        assert (inbox.read() == VALUES).all()
        child.join()
    print(f"{VALUES.size:,} values arrived from process {child.pid}")
