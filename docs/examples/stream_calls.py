"""A put between two streams with no kernel to write and no wait on the host; on a GPU, also as replayed graphs."""

import numpy

import gpunetio

with gpunetio.open("rdma") as dev:
    a, b = dev.queue(), dev.queue()
    a.connect(b.address)
    b.connect(a.address)
    outbox, inbox, landed = dev.alloc(4096, "float32"), dev.alloc(4096, "float32"), dev.signals(1)
    far_inbox, far_landed = dev.attach(inbox.descriptor), dev.attach(landed.descriptor)
    outbox.write(numpy.arange(4096))

    dev.preload()
    sender, receiver = dev.stream(), dev.stream()
    arrived = landed.wait(0, stream=receiver)  # holds the stream, not this thread
    a.put_signal(far_inbox, outbox, far_landed, stream=sender)
    arrived.wait()
    assert (inbox.read() == outbox.read()).all()

    if dev.info.executor == "cuda":
        values = outbox.array
        values += 1  # CuPy loads an operation at its first use
        dev.xp.cuda.Device().synchronize()
        with dev.xp.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            values += 1
            a.put_signal(far_inbox, outbox, far_landed)
            landed.wait(0, stream=stream)  # each replay waits for one signal more
            graph = stream.end_capture()
            for _ in range(10):
                graph.launch()
            stream.synchronize()
        dev.check()
        assert (inbox.read() == numpy.arange(4096) + 11).all()
    print(f"transfers: {landed.read()[0]}, on {dev.info.driver} under the {dev.info.executor} executor")
