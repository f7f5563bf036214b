"""NVIDIA's open GPUNetIO on the double, as it is built into the wheel nvidia-nvshmem-cu13.

With no GPU, mock_cuda.cpp takes the place of the CUDA runtime that is linked into that library.
nvidia_commands.json is last_commands() of the double's log after connect(), for each link, from version VERSION.
test_double_nvidia.py checks it, and writes it if it is not there.
"""

import ctypes
import functools
import hashlib
import ipaddress
import mmap
import os
import platform
import re
import shutil
import struct
import subprocess
import sys
from ctypes import byref, c_char_p, c_uint64, c_void_p
from pathlib import Path

from . import devx_client, ifc
from .devx_client import SIGNALLED, WRITE, Memory, Nic, call, library, until
from .lab import HERE, cache, compiled

VERSION = "3.9.1"
LIBRARY, HEADERS = "nvidia/nvshmem/lib/nvshmem_transport_gpunetio.so.7", "nvidia/nvshmem/include/gpunetio"
HANDLERS = {"cpu": 1, "gpu": 2}  # who rings: enum doca_gpu_dev_verbs_nic_handler
ROUTES = {"dma-buf": 1, "peer": 2}  # enum doca_gpu_verbs_mem_reg_type
ADDRESS, GID_INDEX = "10.0.0.1", 3  # of a RoCE port
WQES = 128
RECORDED = HERE / "nvidia_commands.json"
# What differs from run to run, or is the caller's to choose. The double refuses or fails a wrong one.
ARBITRARY = {"pd", "uar_page", "qpn", "remote_qpn", "cqn_snd", "cqn_rcv", "cq_umem_id", "wq_umem_id", "dbr_umem_id"}
ARBITRARY |= {"dbr_addr", "next_send_psn", "next_rcv_psn", "udp_sport", "flow_label", "retry_count"}


def site():
    return next((Path(entry) for entry in sys.path if Path(entry, LIBRARY).exists()), None)


def missing():
    if platform.machine() != "x86_64":
        return "NVIDIA's code runs on the double only on x86-64"
    return None if site() else f"needs NVIDIA's GPUNetIO: pip install --no-deps nvidia-nvshmem-cu13=={VERSION}"


def kernel():
    """The cubin for an H100 and PTX for later GPUs, or None if it is not built and there is no nvcc."""
    source, headers = HERE / "nvidia_kernel.cu", site() / HEADERS
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [source, *sorted(headers.rglob("*.cuh"))]))
    target = cache() / f"{digest.hexdigest()[:16]}-nvidia.fatbin"
    if not target.exists():
        if not shutil.which("nvcc"):
            return None
        new = f"{target}.{os.getpid()}"
        subprocess.run(["nvcc", "-std=c++20", "-arch=sm_90", "-fatbin", f"-I{headers}", source, "-o", new], check=True)
        os.replace(new, target)
    return target


@functools.cache
def symbols():
    """The address of each function in the library, by its symbol table."""
    path = site() / LIBRARY
    lines = subprocess.run(["nm", path], capture_output=True, text=True, check=True).stdout.splitlines()
    offsets = {words[2]: int(words[0], 16) for words in map(str.split, lines) if words[1] in "tT"}
    library("ibverbs")
    base = ctypes.cast(ctypes.CDLL(path, os.RTLD_LAZY).nvshmemt_init, c_void_p).value - offsets["nvshmemt_init"]
    return {name: base + offset for name, offset in offsets.items()}


@functools.cache
def mock_the_runtime():
    """Starts each of the runtime's functions that the mock has with a jump to the mock's."""
    for name, address in symbols().items():
        if name.startswith("cuda") and (ours := getattr(library("cuda"), name, None)):
            page = c_void_p(address - address % mmap.PAGESIZE)
            assert not ctypes.CDLL(None).mprotect(
                page, 2 * mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
            )
            jump = b"\x48\xb8" + struct.pack("Q", ctypes.cast(ours, c_void_p).value) + b"\xff\xe0"
            ctypes.memmove(address, jump, len(jump))


@ctypes.CFUNCTYPE(c_void_p, c_char_p)
def find(name):
    return symbols()[name.decode()]


@functools.cache
def host():
    flags = "-shared", "-fPIC", "-isystem", str(site() / HEADERS)
    return ctypes.CDLL(compiled("nvidia.so", [HERE / "nvidia_host.cpp"], *flags))


def run(name, *arguments):
    function = host()[name]
    function.restype = c_char_p
    failed = function(*arguments)
    assert not failed, f"{failed.decode()} failed"


class Pair:
    """Two connected QPs, with NCCL's timeouts. `nic` frees them."""

    def __init__(self, nic, link, handler, route, collapsed=False, bus_id=b"mock"):
        bus_id, gid = ctypes.create_string_buffer(bus_id), ipaddress.IPv6Address(f"::ffff:{ADDRESS}").packed
        lid, gid_index, mtu = (0, GID_INDEX, 2) if link == "roce" else (1, 0, 4)
        numbers = HANDLERS[handler], ROUTES[route], collapsed, WQES, lid, gid_index, mtu, 20, 7, 12, 16
        symbols()
        run("open_pair", find, struct.pack("PP11i16s", nic.pd, ctypes.addressof(bus_id), *numbers, gid))
        nic.callback(run, "close_pair")
        run("describe", described := (c_uint64 * 5)())
        self.on_gpu, self.number, self.wqes, self.cqes, self.doorbell = described


def last_commands(log):
    """The fields, other than zero, of the commands that last made a CQ and made and connected a QP."""
    names = "CREATE_CQ", "CREATE_QP", "RST2INIT_QP", "INIT2RTR_QP", "RTR2RTS_QP"
    mailboxes = {line["command"]: bytes.fromhex(line["in"]) for line in log if "command" in line}
    commands = {}
    for name in names:
        assert len(mailboxes[name]) == ifc.size(f"{name.lower()}_in")
        fields = ifc.decode(f"{name.lower()}_in", mailboxes[name])
        own = {re.sub(r"^(qpc|cq_context)\.(primary_address_path\.)?", "", field): fields[field] for field in fields}
        commands[name] = {field: "set" if field in ARBITRARY else value for field, value in own.items()}
    return commands


def connect(link, route="dma-buf"):
    """With no GPU: this writes a WQE, and NVIDIA's host code rings. Says whether the data and a CQE arrived."""
    mock_the_runtime()
    with Nic() as nic:
        pair = Pair(nic, link, "cpu", route)
        memory = Memory(2000, "peer")
        key = nic.key(memory)
        memory.write(0, data := os.urandom(1000))
        wqe = struct.pack(">II3xB4x", WRITE, pair.number << 8 | 3, SIGNALLED)
        wqe += struct.pack(">QI4xIIQ", memory.address + 1000, key, 1000, key, memory.address)
        call("cuMemcpy", pair.wqes, wqe, len(wqe))
        c_uint64.from_address(pair.doorbell).value = 1
        run("ring_for_kernel")
        last = ctypes.create_string_buffer(1)
        completed = until(lambda: not call("cuMemcpy", last, pair.cqes + 63, 1) and last.raw == b"\0")
        return completed and memory.read(1000, 1000) == data


def move_data(link, handler, route, collapsed):
    """On the first GPU. Returns whether the puts and the gets arrived, and how many signals did."""
    # With a collapsed CQ, NVIDIA's wait for a slot ends one WQE early, so a full ring would be overrun.
    threads, rounds, nbytes = (32, 8, 1000) if collapsed else (64, 4, 1000)
    total = threads * rounds * nbytes
    devx_client.CUDA = "libcuda.so.1"
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context := c_void_p()), 0)
    call("cuCtxSetCurrent", context)
    call("cuDeviceGetPCIBusId", bus_id := ctypes.create_string_buffer(32), len(bus_id), 0)
    call("cuModuleLoadData", byref(module := c_void_p()), kernel().read_bytes())
    call("cuModuleGetFunction", byref(function := c_void_p()), module, b"there_and_back")
    call("cuStreamCreate", byref(stream := c_void_p()), 1)
    with Nic() as nic:
        pair = Pair(nic, link, handler, route, collapsed, bus_id=bus_id.value)
        memory = Memory(3 * total + 16, "peer")
        memory.write(0, (data := os.urandom(total)) + bytes(2 * total + 16))
        key = int.from_bytes(nic.key(memory).to_bytes(4), "little")
        places = [memory.address + part * total for part in range(4)]
        arguments = [c_uint64(one) for one in (pair.on_gpu, *places, key, nbytes, rounds)]
        pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        call("cuCtxSynchronize")
        call("cuLaunchKernel", function, 2, 1, 1, threads // 2, 1, 1, 0, stream, pointers, None)

        def has_ended():
            if handler == "cpu":
                run("ring_for_kernel")
            return library("cuda").cuStreamQuery(stream) != 600  # CUDA_ERROR_NOT_READY

        if not until(has_ended, 10):
            nic.pop_all()  # freeing would wait for the kernel, which has no deadline
            raise TimeoutError("NVIDIA's kernel did not end.")
        call("cuStreamSynchronize", stream)
        (signals,) = struct.unpack("Q", memory.read(3 * total, 8))
        return memory.read(total, total) == data, memory.read(2 * total, total) == data, signals / 3
