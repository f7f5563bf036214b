"""Carries a request to the queue that it names, in this process or another, and brings back the reply."""

import _thread
import contextlib
import enum
import functools
import secrets
import struct
import threading
from multiprocessing.connection import Client, Listener
from typing import NamedTuple


class Verb(enum.IntEnum):
    put = 0
    signal = 1
    get = 2
    fetch_add = 3
    compare_swap = 4
    send = 5


class Code(enum.IntEnum):
    ok = 0
    not_ready = 1  # the requester tries again
    local_protection = 2
    remote_access = 3
    retries_exceeded = 4
    message_too_long = 5
    invalid_request = 6
    flushed = 7


class Refused(Exception):
    def __init__(self, code):
        self.code = Code(code)


class Header(NamedTuple):
    to: int
    sender: int
    verb: int
    key: int
    offset: int
    nbytes: int
    value: int
    expected: int


HEADER = struct.Struct("8Q")


class Port:
    """A process's place on the wire. One request is served at a time, under `lock`."""

    def __init__(self):
        self.name = f"gpunetio-model-{secrets.token_hex(8)}"
        self.lock = threading.RLock()
        self.queues = {}
        # No dropped buffer is closed on such a thread. That would pause a drain, which may be waiting for `lock`.
        _thread.start_new_thread(self._accept, (Listener(f"\0{self.name}"),))

    def call(self, name, header, payload):
        if name == self.name:
            return self._serve(header, payload)
        try:
            with Client(f"\0{name}") as connection:
                connection.send_bytes(HEADER.pack(*header) + bytes(payload))
                reply = connection.recv_bytes()
        except (OSError, EOFError):
            raise Refused(Code.retries_exceeded) from None
        if reply[0]:
            raise Refused(reply[0])
        return reply[1:]

    def _serve(self, header, payload):
        with self.lock:
            if header.to not in self.queues:
                raise Refused(Code.retries_exceeded)
            return self.queues[header.to].respond(header, payload)

    def _accept(self, listener):
        while True:
            with contextlib.suppress(OSError, EOFError), listener.accept() as connection:
                request = connection.recv_bytes()
                try:
                    reply = b"\0" + self._serve(Header(*HEADER.unpack_from(request)), request[HEADER.size :])
                except Refused as refusal:
                    reply = bytes([refusal.code])
                connection.send_bytes(reply)


port = functools.cache(Port)
