"""Offers memory to peers on this host, and maps theirs: in this process by its name, else by a memfd or CUDA IPC."""

import hashlib
import os
import secrets
import weakref
from pathlib import Path

from gpunetio import Unavailable, WireError
from gpunetio.backend import Executor, Memory
from gpunetio_dma.p2p import pages, wire

_process = secrets.token_hex(8)
_offered: weakref.WeakValueDictionary[str, Memory] = weakref.WeakValueDictionary()
_offers: weakref.WeakKeyDictionary[Memory, wire.Shared] = weakref.WeakKeyDictionary()
_mapped: weakref.WeakValueDictionary[tuple[Executor, str, wire.Shared], Memory] = weakref.WeakValueDictionary()


def _become_another_process() -> None:
    global _process
    _process = secrets.token_hex(8)


os.register_at_fork(after_in_child=_become_another_process)


def host() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256(f"{boot} {os.readlink('/proc/self/ns/pid')} {os.geteuid()}".encode()).hexdigest()[:16]


def make_owner(executor: Executor, board: Memory) -> wire.Owner:
    return wire.Owner(host=host(), process=_process, pid=os.getpid(), gpu=executor.pci_address, board=offer(board))


def is_this_process(owner: wire.Owner) -> bool:
    return owner.process == _process


def allocate_host(executor: Executor, nbytes: int) -> Memory:
    memory, descriptor = pages.create(executor, nbytes)
    inode = os.fstat(descriptor).st_ino
    _keep(memory, wire.Shared(name=secrets.token_hex(8), nbytes=nbytes, file=descriptor, inode=inode))
    return memory


def offer(memory: Memory) -> wire.Shared:
    if memory not in _offers:
        ipc, offset = _export(memory) if memory.kind == "gpu" else (None, 0)
        _keep(memory, wire.Shared(name=secrets.token_hex(8), nbytes=memory.nbytes, ipc=ipc, offset=offset))
    return _offers[memory]


def peer_gpu(executor: Executor, own: wire.Owner, peer: wire.Owner) -> int | None:
    """The number here of a peer's GPU, made ready to reach. Raises Unavailable if its kernels' memory cannot be."""
    if peer.host != own.host:
        raise Unavailable("it belongs to another host, container or user. Use a backend that has 'network'.")
    if (peer.gpu is None) != (own.gpu is None):
        raise Unavailable("one end runs on the cpu executor and the other on cuda. Use the soft driver.")
    if peer.gpu is None or peer.gpu == own.gpu:
        return executor.gpu
    from gpunetio_dma import gpus

    gpu = gpus.find(executor, peer.gpu)
    if not gpus.has_peer_atomics(executor, gpu):
        raise Unavailable(
            f"GPU {executor.gpu} has no peer access with atomics to GPU {gpu}, which signals need and NVLink gives. "
            "Use verbs_open, which goes through host memory or a card."
        )
    if is_this_process(peer):  # opening an IPC handle does it too, and spares that GPU a context of ours
        gpus.enable_peer_access(executor, gpu)
    return gpu


def reach(executor: Executor, owner: wire.Owner, shared: wire.Shared, nbytes: int, gpu: int | None) -> Memory | None:
    """None if its owner has freed it."""
    _check_size(nbytes, shared.nbytes)
    name = executor, owner.process, shared
    if is_this_process(owner):
        memory = _find(executor, shared)
    elif (memory := _mapped.get(name) or _map(executor, owner, shared, nbytes, gpu)) is not None:
        _mapped[name] = memory
    if memory is not None:
        _check_size(nbytes, min(nbytes, memory.nbytes))  # an IPC handle may cover more
    return memory


def _check_size(claimed: int, real: int) -> None:
    if claimed != real:
        raise WireError(
            f"The address or descriptor is damaged: it claims {claimed} bytes of memory that has {real}. "
            "Send the peer's unchanged."
        )


def _find(executor: Executor, shared: wire.Shared) -> Memory | None:
    memory = _offered.get(shared.name)
    if memory is not None and memory.nbytes and memory.gpu not in (None, executor.gpu):
        from gpunetio_dma import gpus

        if not gpus.is_mapped(executor, memory.address):
            raise Unavailable(
                f"it is in a pool of GPU {memory.gpu} that GPU {executor.gpu} has no access to. Use dev.alloc."
            )
    return memory


def _keep(memory: Memory, shared: wire.Shared) -> None:
    _offers[memory], _offered[shared.name] = shared, memory


def _export(memory: Memory) -> tuple[str | None, int]:
    from gpunetio_dma import gpus

    try:
        handle, offset = gpus.export(memory.executor, memory.address)
    except Unavailable:  # it still serves this process, and `_map` tells any other
        return None, 0
    return handle.hex(), offset


def _map(executor: Executor, owner: wire.Owner, shared: wire.Shared, nbytes: int, gpu: int | None) -> Memory | None:
    if not nbytes:
        return executor.allocate(0, "host")
    if shared.file is not None:
        return pages.open_from(executor, owner.pid, shared.file, shared.inode, nbytes)
    if shared.ipc is None or gpu is None:
        raise Unavailable(
            "another process can map neither a registered host array, nor GPU memory from a pool or from PyTorch's "
            "expandable_segments. Have its owner use dev.alloc."
        )
    from gpunetio_dma import gpus

    try:
        base, size, close = gpus.open_exported(executor, bytes.fromhex(shared.ipc))
    except Unavailable as error:
        raise Unavailable(f"{error} Its owner may have freed it or exited; containers need --ipc=host.") from None
    return Memory(executor, base + shared.offset, max(size - shared.offset, 0), "gpu", close, gpu=gpu)
