"""The proxy driver where either end has no atomics, so that signals travel as writes with immediate."""

import contextlib
import json
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numpy
import pytest
from gpunetio_core.tests import above_queues

import gpunetio
from gpunetio_verbs_open.proxy import mailbox

from .cards import gpu
from .double import Double, missing
from .ends import OK, VALUE, End, connect

PROXY, MLX5 = {"driver": "proxy", "ack_timeout": 10}, {"driver": "mlx5"}
WITHOUT = PROXY | {"atomics": "never"}
WRITE_IMM, FETCH_ADD = 0x09, 0x12
MIX = Path(__file__).with_name("mix.cu")


@contextlib.contextmanager
def ends(*configs, nbytes=4096, **keywords):
    with contextlib.ExitStack() as opened:
        yield [
            opened.enter_context(contextlib.closing(End(nbytes, config=config, executor="cpu", **keywords)))
            for config in configs
        ]


def signal_each_message(near_config, far_config, memory):
    count = 150  # several laps of the mailbox and of the ring
    with ends(near_config, far_config, nbytes=64 * count, signals=memory) as both:
        near, far = connect(*both)
        far.start("watch", 64, count)
        assert near.run("put_signal", 64, count) == [OK] * count
        assert far.signals.read().tolist() == [count]  # a ticket means that its signal was raised
        assert far.wait() == near.buffer.read().view("uint64")[7::8].tolist()
        assert near.run("signal", 0, 3) == [OK] * 3
        assert far.signals.read().tolist() == [count + 3 * VALUE]


@pytest.mark.parametrize("memory", ["host", "gpu"])
@pytest.mark.parametrize(
    ("near", "far"), [(WITHOUT, WITHOUT), (PROXY, WITHOUT), (WITHOUT, PROXY)], ids=["both", "target", "sender"]
)
def test_signals_follow_their_data_whichever_end_lacks_atomics(lab, near, far, memory):
    lab.machine(having=[gpu], trace=True)
    lab.call(signal_each_message, near, far, memory)
    opcodes = [line["opcode"] for line in lab.double.log("entry")]
    assert opcodes.count(WRITE_IMM) > 153
    # A target with atomics has its own NIC add, as its other peers' NICs do.
    assert opcodes.count(FETCH_ADD) == (153 if far == PROXY else 0)


def test_a_card_without_atomics_takes_the_proxy_and_lacks_the_capability(lab):
    lab.machine(atomics=False)
    opened = lab.open()
    assert (opened.driver, opened.details["signals"]) == ("proxy", "writes with immediate")
    assert opened.capabilities == {"get", "send", "network"}
    lab.call(signal_each_message, PROXY, PROXY, "host")
    with pytest.raises(gpunetio.Unavailable, match=r"no atomics.*proxy driver"):
        lab.open(driver="mlx5")


def mix(seed, flush, executor="cpu"):
    """Three queues run one random program each, at once, and all raise the same two words of GPU memory."""
    random, length, lanes = numpy.random.default_rng(seed), 300, 3
    config = {"verbs_open": WITHOUT | {"flush": flush}}
    with gpunetio.open("rdma", executor=executor, backends=config) as dev:
        kinds = random.integers(0, 4, (lanes, length), numpy.uint64)
        kinds[0, :100] = 3  # more sends in a row than their QP holds
        values = random.integers(1, 2**63, (lanes, length), numpy.uint64)
        program, source, target, seen = (dev.alloc((lanes, length), "uint64") for _ in range(4))
        program.write(kinds)
        source.write(values)
        signals, near, far = dev.signals(2), *([dev.queue(64) for _ in range(lanes)] for _ in range(2))
        for one, other in zip(near, far, strict=True):
            one.connect(other.address)
            other.connect(one.address)
        remotes = dev.attach(target.descriptor), dev.attach(signals.descriptor)
        arguments = dev.table(near), dev.table(far), program, source, target, seen, *remotes, length
        gpunetio.compile(MIX, dev).mix(2 * lanes, 1, arguments).wait()
        moved = numpy.where((kinds == 0) | (kinds == 3), values, 0)
        assert signals.read().tolist() == [int(values[kinds == kind].sum()) for kind in (1, 2)]
        assert (target.read() == moved).all()
        assert (seen.read() == numpy.where(kinds == 3, moved.cumsum(axis=1), 0)).all()


@pytest.mark.parametrize(("seed", "flush"), [(1, "auto"), (2, "always")])
def test_no_add_is_lost_and_a_message_follows_earlier_puts(lab, seed, flush):
    lab.machine(having=[gpu], atomics=False)
    lab.call(mix, seed, flush)


@pytest.mark.gpu
@pytest.mark.parametrize("flush", ["auto", "always"])
def test_the_same_holds_for_a_gpus_kernels_and_memory(lab, flush):
    lab.machine(atomics=False)
    lab.call(mix, 3, flush, "cuda")


def signal_amiss(slip):
    with ends(WITHOUT, WITHOUT) as both:
        near, far = connect(*both)
        card, before = far.card(), far.read()
        own, data = (json.loads(each)["routes"]["rc"] for each in (card.signals, card.buffer))
        routes = {
            "key": own | {"key": own["key"] + 1},
            "before": own | {"address": own["address"] - 8},
            "after": own | {"address": own["address"] + 8},
            "misaligned": own | {"address": own["address"] + 4},
            "data": data,
            "closed": own,
        }
        near.attach(
            card._replace(signals=json.dumps(json.loads(card.signals) | {"routes": {"rc": routes[slip]}}).encode())
        )
        words = far.signals._registration.memory
        if slip == "closed":
            far.signals.close()
        with pytest.raises(gpunetio.QueueError, match="remote access error"):
            near.run("signal", 0, 1)
        assert "peer refused" in str(far.error())
        assert (far.read(), words.read().any()) == (before, False)


@pytest.mark.parametrize("slip", ["key", "before", "after", "misaligned", "data", "closed"])
def test_a_signal_outside_open_signals_fails_both_ends_and_changes_nothing(lab, slip):
    lab.call(signal_amiss, slip)


def use_an_atomic(config, verb, words):
    with ends(config, WITHOUT) as both:
        near, far = connect(*both)
        before = far.read()
        with pytest.raises(gpunetio.QueueError, match=f"need atomics, and {words} NIC has none"):
            near.run(verb, 8, 1)
        assert far.read() == before


@pytest.mark.parametrize("case", [(WITHOUT, "fetch_add", "this end's"), (PROXY, "compare_swap", "the peer's")])
def test_an_atomic_says_which_end_has_none(lab, case):
    lab.call(use_an_atomic, *case)


def meet_mlx5():
    with ends(MLX5, WITHOUT, PROXY) as (direct, lacking, able):
        for one, other in ((direct, lacking), (lacking, direct)):
            with pytest.raises(gpunetio.WireError, match=r"no atomics.*driver = 'proxy'"):
                one.connect(other.card())
        assert connect(lacking, able)[0].run("put_signal", 8, 1) == [OK]  # a refusal leaves the queue as it was


def test_mlx5_and_an_end_without_atomics_both_refuse_to_connect(lab):
    lab.call(meet_mlx5)


@contextlib.contextmanager
def signal_held_at(far, near):
    """The far NIC has a signal from `near`, and the thread that would raise it is paused."""
    with far.queue._driver._device.thread.paused():
        near.start("put_signal", 4096, 1)
        while far.buffer._memory.read().tobytes() != near.buffer._memory.read().tobytes():
            time.sleep(0.001)
        time.sleep(0.02)  # for the NIC to take the record too
        yield


def leave(when):
    with ends(WITHOUT, WITHOUT) as both:
        near, far = connect(*both)
        if when == "on seeing it":
            near.start("put_signal", 8, 1)
            while not far.signals.read()[0]:
                pass
            far.close_queue()
            assert near.wait() == [OK]
            return
        with signal_held_at(far, near):
            far.close_queue()
        with pytest.raises(gpunetio.QueueError, match="retries exceeded"):
            near.wait()


@pytest.mark.parametrize("when", ["on seeing it", "before applying it"])
def test_a_sender_learns_whether_a_peer_that_left_had_raised_the_signal(lab, when):
    lab.call(leave, when)


def close_before_the_peer_has_raised_it(how):
    with mock.patch.object(mailbox, "LINGER_SECONDS", 20), ends(WITHOUT, WITHOUT) as both:
        near, far = connect(*both)
        closing, seen = threading.Event(), []

        def close():
            closing.set()
            getattr(near.queue, how)()
            seen.extend(far.signals.read().tolist())

        with signal_held_at(far, near):
            (closer := threading.Thread(target=close)).start()
            closing.wait()
            closer.join(0.5)
        closer.join()
        assert seen == [1]


@pytest.mark.parametrize("how", ["close", "reset"])
def test_no_signal_rises_after_its_senders_close(lab, how):
    lab.call(close_before_the_peer_has_raised_it, how)


def count_qps_once_connected(log):
    with ends(PROXY, PROXY) as both:
        connect(*both)
        return json.loads(Path(log).read_text().splitlines()[-1])["qps"]


def test_ends_that_both_have_atomics_keep_one_qp_each(lab):
    assert lab.call(count_qps_once_connected, lab.double.log_path) == 2


def run_without_atomics(folder, missing_tool, command):
    if remedy := missing():
        missing_tool(remedy)
    double, config = Double(folder, atomics=False), {"DRIVER": "proxy", "ACK_TIMEOUT": "14"}
    done = double.run(command, {f"GPUNETIO_BACKENDS__VERBS_OPEN__{key}": config[key] for key in config}, timeout=850)
    assert double.log("modify_qp")
    return done


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_barrier_and_a_channel_work(tmp_path, missing_tool):
    chosen = "(every_put_of_every_queue or talks_to_a_waiting_kernel) and not p2p"
    command = [*above_queues.command(sys.executable, tmp_path), "-k", chosen]  # the last -k counts
    done = run_without_atomics(tmp_path, missing_tool, command)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_teams_channels_and_calls_from_python_work(tmp_path, missing_tool):
    above_queues.assert_passed(
        run_without_atomics(tmp_path, missing_tool, above_queues.command(sys.executable, tmp_path))
    )


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_the_conformance_suite_passes(tmp_path, missing_tool):
    done = run_without_atomics(
        tmp_path, missing_tool, [sys.executable, "-m", "gpunetio_conformance", "-m", "not large"]
    )
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr
