"""Copies of peers' key tables in this device's own memory, so that a post makes no trip over NVLink to check a key.

A table's owner keeps its mirror current for as long as it has a queue connected here, and else leaves it zero. A post
that a mirror refuses asks the table itself, so a mirror is never wrong, and only sometimes slow.

Addresses are made before their peer is known, so each offers a whole pool. The two ends find the same place in it
from a directory, to which whichever comes first appends the table's name."""

import fcntl
import os
from collections.abc import Callable

from gpunetio.backend import Executor, KeyTable, Memory
from gpunetio_dma.config import MirrorKeys
from gpunetio_dma.p2p import imports, memfd, wire
from gpunetio_dma.p2p.exports import exports

PLACES = 32  # a pool's, which are never given back: a kernel may hold a key for as long as it likes
POOL_BYTES = PLACES * KeyTable.BYTES
_NAME_BYTES = 16
_LONGEST_DIRECTORY = 1 << 16


class Pool:
    """Like the key table that it belongs to, it passes from device to device."""

    def __init__(self, executor: Executor) -> None:
        self.memory = exports().allocate_own(executor, POOL_BYTES)
        try:
            self.directory = memfd.create()
        except OSError as error:
            raise memfd.explain("p2p cannot mirror its peers' keys", error) from None


_pools: dict[KeyTable, Pool] = {}


class Mirrors:
    """One device's: those that it reads, and those that it keeps current. The core's lock covers every call."""

    def __init__(self, executor: Executor, table: KeyTable, owner: wire.Owner, when: MirrorKeys) -> None:
        self._executor, self._table, self._owner = executor, table, owner
        self._kept: dict[str, _Kept] = {}  # by the name of their pool
        self._pool: Pool | None = None
        self.offer: wire.Pool | None = None
        if when == "always" or (when == "auto" and _has_peer_gpus(executor)):
            self._pool = pool = _pools.get(table) or _pools.setdefault(table, Pool(executor))
            self.offer = wire.Pool(
                memory=exports().offer(pool.memory), directory=pool.directory.for_peers(), always=when == "always"
            )

    def of(self, peer: wire.Owner) -> KeyTable | None:
        """The mirror of that peer's table, if it gets one."""
        if not (self._pool and self.offer and _serves(self.offer, self._owner, peer)):
            return None
        mirror = _find(self._pool.memory, self._pool.directory, peer)
        return KeyTable(mirror) if mirror else None

    def keep(self, peer: wire.Address, gpu: int | None) -> Callable[[], None]:
        """Keeps that peer's mirror of this table current, until the result is called. Raises Unavailable."""
        if not (peer.pool and _serves(peer.pool, peer.owner, self._owner)):
            return _nothing
        name = peer.pool.memory.name
        if name not in self._kept:
            if (mirror := self._reach(peer.owner, peer.pool, gpu)) is None:
                return _nothing
            self._table.add_mirror(mirror)
            self._kept[name] = _Kept(mirror)
        self._kept[name].queues += 1
        return lambda: self._let_go(name)

    def _reach(self, peer: wire.Owner, pool: wire.Pool, gpu: int | None) -> Memory | None:
        memory = imports.reach(self._executor, peer, pool.memory, POOL_BYTES, gpu)
        try:
            directory = memfd.open_from(peer.pid, pool.directory)
        except OSError as error:
            raise memfd.explain(f"process {peer.pid}'s mirrors of keys cannot be opened", error) from None
        return _find(memory, directory, self._owner) if memory and directory else None

    def _let_go(self, name: str) -> None:
        kept = self._kept[name]
        kept.queues -= 1
        if not kept.queues:
            self._table.remove_mirror(self._kept.pop(name).mirror)


class _Kept:
    def __init__(self, mirror: Memory) -> None:
        self.mirror, self.queues = mirror, 0


def _nothing() -> None:
    pass


def _serves(pool: wire.Pool, reader: wire.Owner, owner: wire.Owner) -> bool:
    return pool.always or reader.gpu != owner.gpu


def _has_peer_gpus(executor: Executor) -> bool:
    if executor.gpu is None:
        return False
    from gpunetio_dma import gpus

    return any(gpu != executor.gpu and gpus.has_peer_atomics(executor, gpu) for gpu in range(gpus.count(executor)))


def _find(pool: Memory, directory: memfd.Descriptor, owner: wire.Owner) -> Memory | None:
    """The place for that owner's table. None if the pool is full."""
    name = owner.key_table.name.encode()
    try:
        if name not in (names := _names(directory)) and len(names) < PLACES:
            fcntl.fcntl(directory.number, fcntl.F_SETFL, os.O_APPEND)  # appends are atomic, so no lock is needed
            os.write(directory.number, name)
            names = _names(directory)
    except OSError as error:
        raise memfd.explain("a mirror of keys cannot be reserved", error) from None
    if name not in names:
        return None
    address = pool.address + names.index(name) * KeyTable.BYTES
    return Memory(pool.executor, address, KeyTable.BYTES, pool.kind, lambda: pool, gpu=pool.gpu, blocks=False)


def _names(directory: memfd.Descriptor) -> list[bytes]:
    """Those that have a place. Both ends may have appended the same one."""
    text = os.pread(directory.number, _LONGEST_DIRECTORY, 0)
    return list(dict.fromkeys(text[at : at + _NAME_BYTES] for at in range(0, len(text), _NAME_BYTES)))[:PLACES]
