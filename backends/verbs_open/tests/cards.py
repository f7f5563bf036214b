"""Opens devices as a user would, in a process on the ConnectX double, and says what came of it."""

import contextlib
import ctypes
import io
import json
import mmap
import os
import shutil
import tempfile
import warnings
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import gpunetio
from gpunetio._runtime import choice
from gpunetio._runtime.cpu.executor import CpuExecutor
from gpunetio._runtime.executor import Memory
from gpunetio.cli._main import main
from gpunetio_verbs_open.verbs import library, ports

from .double import Double, Port
from .machines import GPU, GPU_SLOT, Sysfs
from .processes import Process

CARRY = Path(gpunetio.__file__).parent / "cli/demo.cu"


class Lab:
    """One process serves many tests, each of which builds its machine anew."""

    def __init__(self, folder, environment=None):
        self.double = Double(folder, {})
        self.sysfs = Sysfs(self.double.sysfs)
        self.process = Process(environment=self.double.env | (environment or {}))
        self.machine()

    def machine(self, devices=None, *, slots=None, having=(), **knobs):
        """`slots` gives devices a PCI slot and a NUMA node. `having` is functions that make context managers, which
        then hold in the process; `knobs` are the double's."""
        shutil.rmtree(self.double.sysfs)
        self.double.log_path.unlink(missing_ok=True)
        self.sysfs.pci(GPU_SLOT)
        for name, (slot, node) in (slots or {}).items():
            self.sysfs.nic(name, slot, node)
        self.double.describe({"mlx5_0": [Port()]} if devices is None else devices)
        self._having = having
        self._variables = {f"DOUBLE_{name.upper()}": _setting(value) for name, value in knobs.items()}

    def call(self, function, *arguments, **variables):
        return self.process.call(_within, self._having, self._variables | variables, function, *arguments)

    def open(self, work=None, *, nic=None, executor="cpu", **config):
        """`work` is given the open device, and `config` is [backends.verbs_open]."""
        return self.call(_open, work, {"nic": nic, "executor": executor, "backends": {"verbs_open": config}})

    def doctor(self, **variables):
        return self.call(_doctor, **{"GPUNETIO_EXECUTOR": "cpu"} | variables)

    def attributes(self):
        """All that the last queue pair to be connected was given."""
        lines = self.double.log("modify_qp")
        last = [line for line in lines if "sq_psn" in line][-1]["qpn"]
        return {name: value for line in lines if line["qpn"] == last for name, value in line.items()}


@dataclass
class Opened:
    driver: str
    nic: str | None
    details: dict
    capabilities: frozenset
    reasons: dict  # why each candidate is out, by its label
    warnings: str
    result: Any


def _setting(value):
    return value if isinstance(value, str) else str(int(value))


def _within(having, variables, function, *arguments):
    with contextlib.ExitStack() as conditions:
        for name, value in variables.items():  # patch.dict would empty the environment under the double's thread
            conditions.callback(os.environ.__setitem__, name, os.environ.get(name, ""))
            os.environ[name] = value
        for condition in having:
            conditions.enter_context(condition())
        return function(*arguments)


def _open(work, keywords):
    with warnings.catch_warnings(record=True, action="always") as caught, gpunetio.open("rdma", **keywords) as dev:
        info, result = dev.info, work(dev) if work else None
    reasons = {one.label: one.reason for one in info.candidates}
    warned = "\n".join(str(one.message) for one in caught if one.category is gpunetio.FallbackWarning)
    return Opened(info.driver, info.nic, dict(info.details), info.capabilities, reasons, warned, result)


def _doctor():
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(io.StringIO()):
        status = main(["doctor", "--json"])
    return status, [gpunetio.backend.Finding(**finding) for finding in json.loads(output.getvalue())["findings"]]


def put(dev, source, peer, memory="auto"):
    """What arrives at the device `peer` when a kernel puts all of a buffer there."""
    target, near, far = peer.alloc(source.nbytes, memory=memory), dev.queue(16), peer.queue(16)
    near.connect(far.address)
    far.connect(near.address)
    arguments = near, dev.attach(target.descriptor), source, source.nbytes, 1 << 20
    gpunetio.compile(CARRY, dev).carry(1, 1, arguments).wait()
    return target.read().tobytes()


def transfer(dev, peer=None):
    """Whether a put of several packets arrives intact."""
    source = dev.alloc(20_000)
    source.write(data := os.urandom(source.nbytes))
    return put(dev, source, peer or dev) == data


@contextlib.contextmanager
def without(name):
    """Gives one of library.LIBRARIES a name that the loader cannot find. The real one may be loaded already."""
    file, *rest = library.LIBRARIES[name]
    library.load.cache_clear()
    with mock.patch.dict(library.LIBRARIES, {name: (f"{file}.absent", *rest)}):
        yield


@contextlib.contextmanager
def memory_outlives(queue_type):
    """Fails if such a queue is closed after its request's memory was freed, or if none is closed."""
    start, close, memories, freed = queue_type.__init__, queue_type.close, {}, []

    def noting(queue, device, request, *arguments, **keywords):
        start(queue, device, request, *arguments, **keywords)
        memories[id(queue)] = [weakref.ref(memory) for memory in request.memory]

    def checking(queue):
        freed.append(sum(memory() is None for memory in memories[id(queue)]))
        close(queue)

    with mock.patch.multiple(queue_type, __init__=noting, close=checking):
        yield
    assert set(freed) == {0}, f"Blocks freed before each close: {freed}"


def another_vendor():
    """The double can only be a ConnectX, so this hides the fact."""
    return mock.patch.object(ports, "_is_mlx5", return_value=False)


def _tell_double(function, *numbers):
    if told := getattr(ctypes.CDLL(None), function, None):  # this process may not be on the double
        told(*map(ctypes.c_uint64, numbers))


class StandInGpu(CpuExecutor):
    """Calls some host memory the GPU's, and refuses what a GPU's driver may refuse."""

    own_memory = "gpu"
    pci_address = GPU

    def __init__(self, *, exports=True, pinnable=True, maps_registers=True, architecture=90):
        super().__init__()
        self.architecture = architecture
        self.orders_nic_writes = architecture >= 90
        self._exports, self._pinnable, self._maps_registers = exports, pinnable, maps_registers

    def allocate(self, nbytes, kind):
        pages = super().allocate(nbytes, "host")
        if kind == "gpu" and not self._pinnable:  # as a GPU's addresses are to Linux
            assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.address), ctypes.c_size_t(nbytes), 0)
        if kind != "gpu":
            return Memory(self, pages.address, nbytes, kind, lambda: pages)
        _tell_double("double_pretend_gpu", pages.address, nbytes)
        return Memory(self, pages.address, nbytes, kind, lambda: _tell_double("double_pretend_gpu", pages.address, 0))

    def copy(self, dst, src, nbytes):
        if self._pinnable:  # otherwise no kernel can run either
            super().copy(dst, src, nbytes)

    def export_dmabuf(self, memory):
        if not self._exports:
            raise gpunetio.Unavailable("This GPU's driver exports none.")
        offset = memory.address % mmap.PAGESIZE
        with tempfile.TemporaryFile() as file:
            file.truncate(offset + memory.nbytes + -(offset + memory.nbytes) % mmap.PAGESIZE)
            _tell_double("double_export", file.fileno(), memory.address - offset)
            return os.dup(file.fileno()), offset

    def map_registers(self, address, nbytes):
        if not self._maps_registers:
            raise gpunetio.Unavailable("The doorbell page cannot be mapped. Set PeerMappingOverride.")
        return super().map_registers(address, nbytes)


def gpu(**traits):
    """Makes the cpu executor a StandInGpu."""
    return mock.patch.object(choice, "cpu_executor", return_value=StandInGpu(**traits))


def why_no_dmabuf():
    executor = choice.cuda_executor(None)
    try:
        os.close(executor.export_dmabuf(executor.allocate(2 << 20, "gpu"))[0])
    except gpunetio.Unavailable as error:
        return str(error)
    return None
