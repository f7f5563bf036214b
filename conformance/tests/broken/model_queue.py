"""A sound queue, in steps small enough for a flaw to replace one. Python plays the NIC, so it is slow."""

import collections
import ctypes
import secrets
import struct
import time
from typing import NamedTuple

from model_wire import Code, Header, Refused, Verb, port

import gpunetio
from gpunetio import backend

CAPABILITIES = frozenset({"get", "atomics", "send", "fault_injection", "seeded_indices"})
RECEIVES = 4096
POST = ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint64)


class Work(NamedTuple):
    verb: int
    local: int
    local_key: int
    remote: int
    remote_key: int
    nbytes: int
    value: int
    expected: int


WORK = struct.Struct("8Q")


class Receive(ctypes.Structure):
    _fields_ = [(name, ctypes.c_uint64) for name in ("local", "local_key", "capacity", "posted", "nbytes", "filled")]


class Shared(ctypes.Structure):
    _fields_ = [("completed", ctypes.c_uint64), ("received", ctypes.c_uint64), ("receives", Receive * RECEIVES)]


class Address(backend.Wire):
    port: str
    number: int


def view(address, nbytes):
    return memoryview((ctypes.c_char * nbytes).from_address(address)).cast("B")


class Queue(backend.Queue):
    capabilities = CAPABILITIES
    kernel_flaw = 0

    def __init__(self, device, request):
        self.device, self.request = device, request
        self.ring, self.doorbell = backend.Ring(request), backend.HostDoorbell(request)
        self.depth = self.ring.depth
        self.memory = request.allocate(ctypes.sizeof(Shared) + self.depth * WORK.size, "host")
        self.shared = Shared.from_address(self.memory.address)
        self.wqes = view(self.memory.address + ctypes.sizeof(Shared), self.depth * WORK.size)
        self.number = secrets.randbits(63)
        self.callback = POST(lambda _, first, end: self.post(first, end))
        self.start()

    # The contract.

    def state(self):
        return self.ring.state() + struct.pack("4Q", self.doorbell.address, self.memory.address, 0, self.kernel_flaw)

    def address(self):
        return Address(port=port().name, number=self.number)

    def connect(self, peer):
        self.peer = peer

    def reset(self):
        self.close()
        self.ring.reset()
        self.doorbell.reset()
        self.drop_receives()
        self.start()

    def close(self):
        self.drain.close()
        with port().lock:
            del port().queues[self.number]

    def describe(self, code):
        return Code(code).name.replace("_", " ")

    def inject(self, fault):
        if fault.error and fault.error not in Code.__members__:
            raise gpunetio.UsageError(f"There is no error {fault.error!r}.")
        with self.device.thread.paused():
            self.fault, self.until_fault, self.due = fault, fault.after, None

    def start(self):
        self.peer, self.failed, self.backlog = None, False, collections.deque()
        self.shared.completed = self.request.first_index
        self.inject(backend.Fault())
        port().queues[self.number] = self
        post = ctypes.cast(self.callback, ctypes.c_void_p).value
        self.drain = backend.Drain(self.device.thread, self.request, self.doorbell, context=0, post=post)

    def drop_receives(self):
        self.memory.write(bytes(ctypes.sizeof(Shared)))

    # The requester, on the device's host thread.

    def post(self, first, end):
        self.fetch(range(first + len(self.backlog), end))
        reached = first
        while self.backlog and not self.failed and self.attempt(self.backlog[0]):
            self.backlog.popleft()
            reached += 1
            self.complete(reached)
        if reached == first:
            time.sleep(0.0001)  # leaves the interpreter to the test
        return reached

    def fetch(self, indices):
        self.backlog += (Work(*WORK.unpack_from(self.wqes, index % self.depth * WORK.size)) for index in indices)

    def complete(self, count):
        self.shared.completed = count

    def attempt(self, work):
        """Whether the WQE is over, so that the next may start."""
        try:
            self.suffer_fault()
            self.execute(work)
        except Refused as refusal:
            return refusal.code != Code.not_ready and self.refused(refusal.code)
        self.until_fault, self.due = max(self.until_fault - 1, 0), None
        return True

    def suffer_fault(self):
        if self.until_fault:
            return
        if self.fault.error:
            raise Refused(Code[self.fault.error])
        self.due = self.due or time.monotonic() + self.fault.delay
        if self.fault.stall or time.monotonic() < self.due:
            raise Refused(Code.not_ready)

    def refused(self, code):
        self.fail(code)
        return False

    def fail(self, code):
        self.failed = True
        self.request.fail(code)

    def execute(self, work):
        local = b"" if work.verb == Verb.signal else self.local(work.local_key, work.local, work.nbytes)
        if work.verb in (Verb.put, Verb.signal, Verb.send):
            self.transmit(work, local)
        else:
            local[:] = self.transmit(work, b"")

    def transmit(self, work, payload):
        fields = work.verb, work.remote_key, work.remote, work.nbytes, work.value, work.expected
        return port().call(self.peer.port, Header(self.peer.number, self.number, *fields), payload)

    def local(self, key, address, nbytes):
        if key not in self.device.buffers:
            raise Refused(Code.local_protection)
        return view(address, nbytes)

    # The responder, under the port's lock.

    def respond(self, header, payload):
        if self.peer is None:
            raise Refused(Code.not_ready)
        if self.failed or self.peer.number != header.sender:
            raise Refused(Code.retries_exceeded)
        if header.verb == Verb.send:
            self.deliver(payload)
            return b""
        target = self.target(header)
        if header.verb == Verb.put:
            self.write(target, payload)
            return b""
        old = bytes(target)
        if header.verb != Verb.get:
            word = target.cast("Q")  # a kernel that polls it sees one store
            word[0] = self.updated(word[0], header)
        return old

    def target(self, header):
        buffer = self.device.buffers.get(header.key)
        if not buffer or not self.allows(buffer, header) or header.offset + header.nbytes > buffer.nbytes:
            raise Refused(Code.remote_access)
        return view(buffer.address + header.offset, header.nbytes)

    def allows(self, buffer, header):
        return buffer.access == "write" or (buffer.access == "read" and header.verb == Verb.get)

    def write(self, target, payload):
        target[:] = payload

    def updated(self, old, header):
        if header.verb == Verb.compare_swap:
            return header.value if old == header.expected else old
        return (old + header.value) % 2**64

    def deliver(self, message):
        receive = self.next_receive()
        try:
            self.check_room(receive, len(message))
            self.local(receive.local_key, receive.local, len(message))[:] = message
        except Refused as refusal:
            self.fail(refusal.code)
            raise
        receive.nbytes = len(message)
        receive.filled = receive.posted
        self.shared.received += 1

    def next_receive(self):
        receive = self.shared.receives[self.shared.received % RECEIVES]
        if receive.posted <= self.shared.received:
            raise Refused(Code.not_ready)
        return receive

    def check_room(self, receive, nbytes):
        if nbytes > receive.capacity:
            raise Refused(Code.message_too_long)
