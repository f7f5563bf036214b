"""Every wait ends: by silence, the source's end, an abort, a reset, closing, Ctrl-C or exit."""

import json
import signal
import time
from typing import Any

import pytest

import gpunetio
from gpunetio_conformance.eth.child import takes_all, wait_for_ever
from gpunetio_conformance.eth.launches import How, Run, Scope, Then, kernels, send, take, words
from gpunetio_conformance.eth.traffic import SMALL_RING, Feed, expect
from gpunetio_conformance.eth.wires import Wire
from gpunetio_conformance.link import SHORT, promptly
from gpunetio_conformance.processes import Child, Spawn
from gpunetio_conformance.script import eventually
from gpunetio_conformance.steps import DEFAULT


@pytest.mark.guarantee(4)
@pytest.mark.carries("live")
@pytest.mark.parametrize(("scope", "patience"), [(Scope.thread, 10**8), (Scope.warp, 0), (Scope.block, 10**7)])
def test_an_explicit_timeout_ends_a_loop_and_is_no_error(wire: Wire, scope: Scope, patience: int) -> None:
    feed = Feed(wire, wire.frames(20), timeout=SHORT)
    rx = feed.receiver(depth=SMALL_RING)
    take(rx, feed.log(), scope, grid=2, block=40, patience=patience).ends("timeout")
    assert rx.error is None
    takes_all(feed, rx)


@pytest.mark.guarantee(4)
@pytest.mark.carries("live")
@pytest.mark.parametrize("scope", Scope, ids=lambda scope: scope.name)
def test_silence_until_the_deadline_fails_the_receiver(wire: Wire, scope: Scope) -> None:
    feed = Feed(wire, wire.frames(20), timeout=SHORT)
    rx = feed.receiver(depth=SMALL_RING)
    take(rx, feed.log(), scope, grid=2, block=40, patience=DEFAULT).fails("timeout", "No packet came")
    rx.reset()
    feed.finish()
    take(rx, log := feed.log()).ends("closed")
    feed.check(rx, log)


@pytest.mark.guarantee(4)
@pytest.mark.carries("live")
def test_silence_is_that_of_the_whole_receiver(wire: Wire) -> None:
    """Eight warps share five packets, so some get none for longer than their patience."""
    feed = Feed(wire, wire.frames(15))
    rx, log = feed.receiver(depth=SMALL_RING), feed.log()
    for patience in (0.3, 1.5, 6):  # a busy machine may make a real silence, and then gets more time
        moments = [time.monotonic()]
        run = take(rx, log, Scope.warp, block=256, patience=int(patience * 1e9)).await_mark()
        gaps = []
        for _ in range(5):
            time.sleep(patience / 4)
            moments.append(time.monotonic())
            feed.send(1)
            eventually(lambda: run.launch.done() or not rx.stats().waiting, "the packet to be taken")  # noqa: B023
            statuses = run.statuses()
            gaps.append(time.monotonic() - moments[-2])
        run.ends("timeout")
        if max(gaps) < patience:
            assert statuses == {"not reached"}
            return
    pytest.skip("needs a machine that is less busy")


@pytest.mark.guarantee(4)
@pytest.mark.parametrize("count", [0, 3])
def test_the_end_of_a_source_lasts(wire: Wire, count: int) -> None:
    feed = Feed(wire, wire.frames(count))
    rx, log = feed.receiver(depth=SMALL_RING), feed.log()
    feed.finish()
    for scope in Scope:
        take(rx, log, scope, grid=2, block=40).ends("closed")
    feed.check(rx, log)


@pytest.mark.guarantee(4, 7)
def test_stop_ends_a_waiting_kernel_with_no_error(wire: Wire) -> None:
    _, rx, run = wait_for_ever(wire)
    with promptly():
        rx.stop()
        run.ends("closed")


@pytest.mark.guarantee(4, 7)
@pytest.mark.parametrize("ending", ["abort", "reset"])
def test_an_abort_or_reset_ends_a_waiting_kernel_and_the_receiver_works_again(wire: Wire, ending: str) -> None:
    feed, rx, run = wait_for_ever(wire)
    with promptly():
        feed.dev.abort() if ending == "abort" else rx.reset()
        run.fails("aborted")
    if ending == "abort":
        rx.reset()
    takes_all(feed, rx)


@pytest.mark.guarantee(7)
@pytest.mark.parametrize("what", ["receiver", "device"])
def test_closing_ends_a_waiting_kernel_and_frees_the_source(wire: Wire, what: str) -> None:
    feed, rx, run = wait_for_ever(wire)
    with promptly():
        (rx if what == "receiver" else feed.dev).close()
        run.fails("aborted")
    if what == "device":
        feed = Feed(wire, feed.frames)
    takes_all(feed, feed.receiver(depth=SMALL_RING))


@pytest.mark.guarantee(4, 7)
def test_an_abort_ends_a_sleep(wire: Wire) -> None:
    dev = wire.open(receives=False, sends=True)
    run = Run(dev, kernels(dev).doze, dev.sender(SMALL_RING), 10**15, words(dev, [0] * 16), block=8).await_mark()
    with promptly():
        dev.abort()
        run.fails("aborted")


@pytest.mark.guarantee(7)
@pytest.mark.requires("timed_send")
@pytest.mark.carries("live")
def test_closing_does_not_wait_for_a_timed_frame(wire: Wire) -> None:
    dev = wire.open(receives=False, sends=True)
    run = send(dev.sender(SMALL_RING), wire.frames(1), times=[dev.now() + 60 * 10**9]).await_mark()
    with promptly():
        dev.close()
        run.fails("aborted")
    expect(wire, [])


@pytest.mark.guarantee(7)
@pytest.mark.parametrize("what", ["sender", "device"])
def test_closing_sends_the_frames_that_a_kernel_left(wire: Wire, what: str) -> None:
    dev = wire.open(receives=False, sends=True)
    tx, frames = dev.sender(256), wire.frames(200)
    send(tx, frames, How.bytes, Then.ring).ends()
    (tx if what == "sender" else dev).close()
    expect(wire, frames)


@pytest.mark.guarantee(6, 7)
@pytest.mark.requires("timed_send")
@pytest.mark.carries("live")
@pytest.mark.parametrize("what", ["sender", "device"])
def test_closing_reports_the_frames_that_it_could_not_send(wire: Wire, what: str) -> None:
    dev = wire.open(receives=False, sends=True)
    tx, frames = dev.sender(SMALL_RING), wire.frames(3)
    send(tx, frames, How.bytes, Then.ring, times=[0, dev.now() + 60 * 10**9, 0]).ends()
    with promptly(), pytest.raises(gpunetio.QueueError, match="2 of its 3 frames unsent"):
        (tx if what == "sender" else dev).close()
    expect(wire, frames[:1])


def waiting_child(spawn: Spawn, role: str, wire_options: dict[str, Any]) -> Child:
    child = spawn(role, json.dumps(wire_options))
    assert child.receive() == b"waiting"
    return child


@pytest.mark.guarantee(7)
def test_ctrl_c_aborts_the_kernel_and_the_program_can_go_on(spawn: Spawn, wire_options: dict[str, Any]) -> None:
    child = waiting_child(spawn, "interrupted", wire_options)
    with promptly():
        child.send_signal(signal.SIGINT)
        assert child.receive() == b"True aborted"
    child.ends()


@pytest.mark.guarantee(7)
def test_interpreter_exit_aborts_a_kernel_that_waits_for_ever(spawn: Spawn, wire_options: dict[str, Any]) -> None:
    child = waiting_child(spawn, "leaves", wire_options)
    with promptly():
        assert "Traceback" not in child.ends()
