from __future__ import annotations

import contextlib
import functools
from typing import TYPE_CHECKING

from gpunetio import Error, Unavailable
from gpunetio.backend import Memory, Queue, QueueRequest
from gpunetio_dma import board, failures
from gpunetio_dma._native import lib
from gpunetio_dma.p2p import sharing, wire

if TYPE_CHECKING:
    from gpunetio_dma.p2p.device import P2pDevice


class P2pQueue(Queue):
    kernels_copy = True

    def __init__(self, device: P2pDevice, request: QueueRequest) -> None:
        self._device, self._request = device, request
        self.depth = request.depth  # it has no ring to fill
        self._entry = device.board.enter()
        self._peer_key = self._no_peer = board.make_key(device.board.memory, 0, board.NEVER)
        self._connection = contextlib.ExitStack()
        self._watched = False
        self._failure = 0

    def state(self) -> bytes:
        return self._peer_key.to_bytes(8, "little")

    def address(self) -> wire.Address:
        return wire.Address(owner=self._device.owner, slot=self._entry.slot, generation=self._entry.generation)

    def connect(self, peer: wire.Address) -> None:
        try:
            peer_board, _ = self._device.reach_board(peer.owner)
            if not sharing.is_this_process(peer.owner):
                on_exit = functools.partial(self._peer_exited, peer_board, peer)
                self._connection.callback(self._device.watcher.watch(peer.owner.pid, on_exit))
                self._watched = True
        except Unavailable as error:
            raise Unavailable(f"p2p cannot reach that queue: {error}") from None
        self._request.memory.append(peer_board)  # kernels read it for as long as they can reach this queue
        self._connection.callback(self._request.memory.remove, peer_board)
        self._peer_key = board.make_key(peer_board, peer.slot, peer.generation)

    def check(self) -> int:
        if self._watched:
            self._device.watcher.look()
        return self._failure

    def describe(self, code: int) -> str:
        return failures.describe(code)

    def reset(self) -> None:
        self.close()
        self._entry = self._device.board.enter()

    def close(self) -> None:
        self._connection.close()
        self._peer_key, self._watched, self._failure = self._no_peer, False, 0
        self._entry.close()

    def _peer_exited(self, peer_board: Memory, peer: wire.Address) -> None:
        """One that closed its queue first has left in good order, and only later posts fail."""
        with contextlib.suppress(Error):
            if not board.read_rights(peer_board, peer.slot, peer.generation):
                return
        self._failure = lib.GPUNETIO_DMA_PEER_EXITED
        self._request.fail(self._failure)
