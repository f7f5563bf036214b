"""A kernel writes to, reads from, sends to and signals a plain verbs program, which does the same in return.

python3 pyverbs_end.py DEVICE GID_INDEX HOST PORT    # first; it listens on HOST
python gpunetio_end.py HOST PORT
"""

import hashlib
import socket
import sys

import gpunetio

SOURCE = r"""
#include <gpunetio/rdma.cuh>
using namespace gpunetio;

// Both ends have four parts of n bytes: their own data, then the other's as written, as read and as sent.
extern "C" __global__ void exchange(rdma::Queue q, Buffer mine, Signal arrived, rdma::Remote theirs,
                                    rdma::RemoteSignal done, size_t n) {
    auto message = q.recv(mine + 3 * n, n);
    q.put_signal(theirs + n, mine, n, done);
    q.get(mine + 2 * n, theirs, n);
    q.send(mine, n);
    q.flush();
    q.wait(message);
    q.wait_signal(arrived, 1);
}
"""
PART = 20_000


def data_of(name):
    return hashlib.shake_128(name.encode()).digest(PART)


def main(host, port):
    with gpunetio.open("rdma") as dev, socket.create_connection((host, int(port)), timeout=120) as peer:
        lines = peer.makefile("rb")

        def swap(line):
            peer.sendall(line + b"\n")
            return lines.readline(16384)

        exchange = gpunetio.compile(SOURCE, dev).exchange
        queue, mine, arrived = dev.queue(), dev.alloc(4 * PART), dev.signals(1)
        mine.write(data_of("gpunetio") + bytes(3 * PART))

        queue.connect(swap(queue.address))
        theirs, done = dev.attach(swap(mine.descriptor)), dev.attach(swap(arrived.descriptor))
        swap(b"connected")
        exchange(1, 1, (queue, mine, arrived, theirs, done, PART)).wait()
        if mine.read()[PART:].tobytes() != 3 * data_of("pyverbs"):
            sys.exit("The data from pyverbs is wrong.")
        swap(b"finished")  # until then, the peer may still be reading
        print(f"{PART} bytes each written, read and sent from pyverbs, through {dev.info.driver} on {dev.info.nic}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
