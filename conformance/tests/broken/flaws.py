"""Bugs that drivers have. Each class replaces one part of the model backend."""

import contextlib
import ctypes
import enum
import time

from model_backend import Choice, Device
from model_queue import CAPABILITIES, Queue, view
from model_wire import Code, Refused, Verb, port


class Flaw(enum.IntEnum):
    """Those in model_backend.cuh."""

    ring_is_a_stub = 1
    tickets_of_16_bits = 2
    tests_the_doorbell = 3
    last_is_completed = 4
    progress_is_a_stub = 5


class DeferredPostsNeverStart(Queue):
    kernel_flaw = Flaw.ring_is_a_stub


class SixteenBitWrap(Queue):
    """Compares a ticket with the card's 16-bit counter, as if that never wrapped."""

    kernel_flaw = Flaw.tickets_of_16_bits


class WaitReturnsAtOnce(Queue):
    """Takes a post that was rung for one that is done."""

    kernel_flaw = Flaw.tests_the_doorbell


class FlushWaitsForNothing(Queue):
    """`last` gives the latest completion, not the latest post."""

    kernel_flaw = Flaw.last_is_completed


class ReportsNoProgress(Queue):
    """Its deadlines count from the start of a wait, however many posts complete."""

    kernel_flaw = Flaw.progress_is_a_stub


class SignalOvertakesData(Queue):
    """Signals have a lane of their own, which is served first."""

    def fetch(self, indices):
        super().fetch(indices)
        self.backlog = type(self.backlog)(sorted(self.backlog, key=lambda work: work.verb != Verb.signal))


class EarlyCompletion(Queue):
    """Completes a WQE once it has been fetched."""

    def fetch(self, indices):
        super().fetch(indices)
        self.shared.completed = indices.stop

    def complete(self, count):
        pass


class SignalOvertakesLongPut(Queue):
    """Sends the second half of a put of over 4 MiB by a slower lane, which only completions wait for."""

    half = None

    def execute(self, work):
        if work.verb != Verb.signal:
            self.land()
        if work.verb == Verb.put and work.nbytes > 4 << 20:
            first = work.nbytes // 2
            self.half = work._replace(local=work.local + first, remote=work.remote + first, nbytes=work.nbytes - first)
            work = work._replace(nbytes=first)
        try:
            super().execute(work)
        except Refused:
            self.half = None
            raise

    def complete(self, count):
        if not (self.half and self.backlog and self.backlog[0].verb == Verb.signal):
            self.land()
            super().complete(count)

    def land(self):
        if half := self.half:
            time.sleep(0.02)
            self.half = None
            super().execute(half)


class EarlyCompletionAfterManyPosts(Queue):
    """For one lap of the ring after its 65,536th WQE, takes each slot's old completion for the new one."""

    capabilities = CAPABILITIES - {"seeded_indices"}
    executed = 0

    def execute(self, work):
        if self.executed // self.depth == 2**16 // self.depth:
            self.shared.completed = self.executed + 1
            time.sleep(0.001)
        super().execute(work)
        self.executed += 1


class OnlyTheLastOfABatchCompletes(Queue):
    """Asks for one completion for each doorbell, though a send among them may wait for its receive."""

    def complete(self, count):
        if not self.backlog:
            super().complete(count)


class FlushedHidesTheCause(Queue):
    """Reads only the last completion of a batch, which after an error says no more than that."""

    def refused(self, code):
        return super().refused(code if len(self.backlog) == 1 else Code.flushed)


class DroppedPut(Queue):
    """An off-by-one where the ring wraps loses the put in its last slot."""

    def fetch(self, indices):
        super().fetch(indices)
        for place, index in enumerate(indices, len(self.backlog) - len(indices)):
            if index % self.depth == self.depth - 1 and self.backlog[place].verb == Verb.put:
                self.backlog[place] = self.backlog[place]._replace(nbytes=0)


class DoubledPut(Queue):
    """Now and then an acknowledgement is late, so a put goes out again, and the responder spots no duplicate."""

    sent, again = 0, None

    def transmit(self, work, payload):
        reply = super().transmit(work, payload)
        self.sent += 1
        if self.again and self.sent % 16 == 8:
            with contextlib.suppress(Refused):
                super().transmit(*self.again)
            self.again = None
        elif work.verb == Verb.put and not self.again:
            self.again = work, bytes(payload)
        return reply


class DoubledSignal(Queue):
    """Now and then a signal is sent again, and added again."""

    signals = 0

    def transmit(self, work, payload):
        self.signals += work.verb == Verb.signal
        if work.verb == Verb.signal and self.signals % 100 == 0:
            super().transmit(work, payload)
        return super().transmit(work, payload)


class EmptyPutStopsItsSignal(Queue):
    """Skips an empty put, and with it the signal that is chained to it."""

    skipping = False

    def execute(self, work):
        if not (self.skipping and work.verb == Verb.signal):
            super().execute(work)
        self.skipping = work.verb == Verb.put and not work.nbytes


class WrongLastByte(Queue):
    """Copies in pairs of bytes, and forgets an odd one."""

    def write(self, target, payload):
        even = len(payload) & ~1
        target[:even] = payload[:even]


class WritePastTheEnd(Queue):
    """Pads a put to four bytes, as the wire does, and writes the padding too."""

    def write(self, target, payload):
        if payload:
            padded = bytes(payload) + bytes(-len(payload) % 4)
            view(ctypes.addressof(target.obj), len(padded))[:] = padded


class NonAtomicAdd(Queue):
    """Adds by a read and, a round trip later, a write. Other queues run in between."""

    verb, old = Verb.fetch_add, None

    def transmit(self, work, payload):
        if work.verb != self.verb:
            return super().transmit(work, payload)
        if self.old is None:
            self.old = super().transmit(work._replace(verb=Verb.get), b"")
            raise Refused(Code.not_ready)
        old, self.old = self.old, None
        total = (int.from_bytes(old, "little") + work.value) % 2**64
        super().transmit(work._replace(verb=Verb.put), total.to_bytes(8, "little"))
        return old


class NonAtomicSignal(NonAtomicAdd):
    verb = Verb.signal


class NarrowCompare(Queue):
    """compare_swap looks at 32 bits."""

    def updated(self, old, header):
        if header.verb == Verb.compare_swap and (old ^ header.expected) % 2**32 == 0:
            return header.value
        return super().updated(old, header)


class ThirtyTwoBitOffset(Queue):
    def transmit(self, work, payload):
        return super().transmit(work._replace(remote=work.remote % 2**32), payload)


class ThirtyTwoBitSignal(Queue):
    """Carries the amount as immediate data."""

    def transmit(self, work, payload):
        return super().transmit(work._replace(value=work.value % 2**32) if work.verb == Verb.signal else work, payload)


class NoBoundsCheck(Queue):
    """Lets a message overrun its receive. The core checks every other bound before a backend sees the call."""

    def check_room(self, receive, nbytes):
        pass


class NoAccessCheck(Queue):
    def allows(self, buffer, header):
        return True


class SwallowedError(Queue):
    """Counts a completion without reading its status."""

    def refused(self, code):
        return True


class RunsOnAfterAnError(Queue):
    """Reports the error, then recovers and executes what was posted behind it."""

    def refused(self, code):
        self.request.fail(code)
        self.fault = type(self.fault)()
        return True


class FalseCapability(Queue):
    """Claims atomics without asking the NIC, which has none."""

    def respond(self, header, payload):
        if header.verb in (Verb.fetch_add, Verb.compare_swap):
            raise Refused(Code.invalid_request)
        return super().respond(header, payload)


class ReceivesOutOfOrder(Queue):
    """Keeps free receives on a stack."""

    def next_receive(self):
        free = [one for one in self.shared.receives if one.posted > one.filled]
        if not free:
            raise Refused(Code.not_ready)
        return max(free, key=lambda one: one.posted)


class ReceivesSurviveReset(Queue):
    """Clears the kernel's receives, but not the copies that the NIC has fetched."""

    stale = ()

    def drop_receives(self):
        self.stale = [type(one).from_buffer_copy(one) for one in self.shared.receives if one.posted > one.filled]
        super().drop_receives()

    def deliver(self, message):
        if self.stale:
            receive = self.stale.pop(0)
            self.local(receive.local_key, receive.local, len(message))[:] = message
        super().deliver(message)


class BytesMoveAfterReset(Queue):
    """What the NIC had fetched goes out on the next connection."""

    leftovers = ()

    def reset(self):
        with self.device.thread.paused():
            self.leftovers = list(self.backlog)
        super().reset()

    def post(self, first, end):
        leftovers, self.leftovers = self.leftovers, ()
        for work in leftovers:
            with contextlib.suppress(Refused):
                self.execute(work)
        return super().post(first, end)


class BytesMoveAfterClose(Queue):
    """Closing stops the requester, and leaves the responder serving."""

    def close(self):
        self.drain.close()
        port().queues[self.number] = self


class ClosedBufferStillWritten(Device):
    """A cache of registrations, which nothing invalidates."""

    def register(self, memory, access):
        buffer = super().register(memory, access)
        buffer.pinned = memory
        return buffer

    def deregister(self, buffer):
        pass


class ReusedKey(Device):
    """A key is made from the address, so registering memory again revives its old descriptors."""

    def new_key(self, memory):
        return memory.address


class NamedDriverFallsBack(Choice):
    """Does not insist on the driver that the user named."""

    def named_driver(self, config):
        return None
