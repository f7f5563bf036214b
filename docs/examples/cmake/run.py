"""Runs the kernel that CMake built: python run.py build/libscatter.so"""

import ctypes
import math
import os
import sys

import numpy

import gpunetio

CHUNK = 1024


def load(path):
    launcher = ctypes.CDLL(os.path.abspath(path)).launch_scatter
    handle = [ctypes.c_char_p, ctypes.c_size_t]
    launcher.argtypes = [ctypes.c_int, ctypes.c_void_p, *handle * 3, ctypes.c_size_t, ctypes.c_size_t]
    launcher.restype = ctypes.c_char_p
    return launcher


def scatter(launcher, stream, queue, dst, src):
    handles = [part for one in (queue, dst, src) for part in (one.handle, len(one.handle))]
    if error := launcher(queue.device.info.gpu, stream.ptr, *handles, CHUNK, math.ceil(src.nbytes / CHUNK)):
        raise RuntimeError(error.decode())


def main(library):
    launcher = load(library)
    data = numpy.random.default_rng().integers(256, size=1_000_000, dtype="uint8")
    with gpunetio.open("rdma", executor="cuda") as dev:
        src, dst = dev.alloc(data.size), dev.alloc(data.size)
        src.write(data)
        a, b = dev.queue(), dev.queue()
        a.connect(b.address)
        b.connect(a.address)

        remote, stream = dev.attach(dst.descriptor), dev.stream()  # both must outlive the kernel
        scatter(launcher, stream, a, remote, src)
        dev.xp.cuda.runtime.streamSynchronize(stream.ptr)
        dev.check()  # raises the decoded error, if a queue failed

        numpy.testing.assert_array_equal(dst.read(), data)
        print(f"{data.size} bytes arrived")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
