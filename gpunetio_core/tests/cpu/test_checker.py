"""The race checker finds each fault whatever the timing and the driver, and says nothing of its mended twin."""

import contextlib
import re
import subprocess
import time
from pathlib import Path

import pytest

import gpunetio
from gpunetio import RaceError
from gpunetio._runtime.activity import ACTIVITY

RACES = Path(__file__).with_name("races.cu")
WORDS = {
    "target_before_signal": r"byte 12 of rank 1's uint8\[1024\] buffer.*rank 0's put writes it.*wait for a signal",
    "too_low_a_value": "byte 64 of rank 1's.*after a wait for a signal",
    "another_senders_add": "byte 12 of rank 1's.*Other adds can bring the signal to 1 before that put lands",
    "fetched_before_ticket": "rank 0's get writes it.*until its ticket",
    "source_before_ticket": "rank 0's put reads it.*only once its post's ticket",
    "signal_on_another_queue": "on the same queue",
    "signal_after_get": "a signal does not order an earlier get",
    "no_barrier_before_post": "put a barrier before it",
    "no_barrier_before_signal": "a signal that follows the put",
    "two_puts": "byte 60 .*Two puts may land in either order",
    "refilled_inbox": "may be refilled only after",
    "refilled_after_one_barrier": "may be refilled only after",
    "cleared_counter": "never clear a signal",
    "value_as_a_flag": "after a wait for a signal",
    "last_thread_posts": "put a barrier before it",
    "copied_into_a_source": "byte 30 .*only once its post's ticket",
    "beyond_the_end": "a store to byte 1024 of rank 0's .* beyond its end, in thread",
    "misaligned": "a misaligned access",
    "saturating_cast": "which a GPU saturates",
}
DRIVERS = {"p2p": {}, "soft": {"p2p": False, "backends": {"verbs_open": {"driver": "soft"}}}}


@contextlib.contextmanager
def two_ranks(driver, seed=0):
    with contextlib.ExitStack() as undo:
        teams = gpunetio.Team.local(2, queues=2, check=True, seed=seed, executor="cpu", **DRIVERS[driver])
        yield [undo.enter_context(team) for team in teams]


def reports(teams, module, name, faulty, pause):
    memory = [(team.alloc(1024), team.alloc(1024), team.signals(1)) for team in teams]
    launches, found = [], []
    for team, own in list(zip(teams, memory, strict=True))[:: -1 if pause < 0 else 1]:
        time.sleep(abs(pause) * len(launches))
        launches.append(module[name](1, 64, (team, *own, faulty)))
    for launch in launches:
        try:
            launch.wait()
        except RaceError as error:
            found.append(str(error))
    return found


def check_every_case(driver, seed, pause=0):
    """`pause` is how much later rank 1 is launched than rank 0."""
    source = RACES.read_text().splitlines()
    with two_ranks(driver, seed) as teams:
        module = gpunetio.compile(RACES, teams[0].device, options=["-w"])
        assert set(module) == set(WORDS)
        for name, words in WORDS.items():
            assert reports(teams, module, name, faulty=False, pause=pause) == [], name
            found = reports(teams, module, name, faulty=True, pause=pause)
            assert found, name
            lines = {number for number, line in enumerate(source, 1) if line.endswith(f"// {name}")}
            for report in found:
                assert {int(line) for line in re.findall(r", at races.cu:(\d+)", report)} == lines, report
                assert all(re.search(part, report) for part in words.split(".*")), report


@pytest.mark.parametrize("driver", DRIVERS)
def test_each_fault_is_caught_with_its_lines_and_its_twin_is_clean(each_cxx, driver):
    check_every_case(driver, 0)


@pytest.mark.slow
@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize("seed", range(1, 20))
def test_so_it_is_under_other_seeds(driver, seed):
    check_every_case(driver, seed)


@pytest.mark.parametrize("driver", DRIVERS)
@pytest.mark.parametrize("pause", [0.06, -0.06])
def test_so_it_is_if_one_rank_may_have_ended_before_the_other_starts(driver, pause):
    check_every_case(driver, 0, pause)


LEAVING = r"""#include <gpunetio/rdma.cuh>
using namespace gpunetio;
extern "C" __global__ void post(rdma::Queue q, rdma::Remote dst, Buffer src) { q.put(dst, src, 64); }
extern "C" __global__ void flush(rdma::Queue q) { q.flush(); }
extern "C" __global__ void change(char* bytes) { bytes[threadIdx.x] = 1; }
"""


def test_a_kernels_end_completes_none_of_its_posts():
    with gpunetio.open("rdma", executor="cpu", check=True) as dev:
        module, source, target = gpunetio.compile(LEAVING, dev), dev.alloc(64), dev.alloc(64)
        here, there = dev.queue(), dev.queue()
        here.connect(there.address)
        there.connect(here.address)
        arguments = here, dev.attach(target.descriptor), source
        module.post(1, 1, arguments).wait()
        with pytest.raises(RaceError, match=r"(?s)kernel post, at kernel.cu:3.*at kernel.cu:5.*even if the kernel"):
            module.change(1, 64, (source,)).wait()
        with pytest.raises(RaceError, match=r"(?s)write\(\) failed.*Python writes it"):
            source.write(3)
        module.flush(1, 1, (here,))
        module.change(1, 64, (source,)).wait()
        module.post(1, 1, arguments).wait()
        here.reset()
        source.write(3)
        assert source.read().tolist() == [3] * 64


COPYING = r"""#include <gpunetio/dma.cuh>
using namespace gpunetio;
extern "C" __global__ void relay(dma::Queue q, Buffer bytes, bool waits) {
    const Ticket first = q.copy(bytes + 64, bytes, 64);
    if (waits) q.wait(first);
    q.wait(q.copy(bytes + 128, bytes + 64, 64));
}
"""


def test_dma_posts_run_in_any_order():
    with gpunetio.open("dma", executor="cpu", check=True) as dev:
        relay, arguments = gpunetio.compile(COPYING, dev).relay, (dev.queue(), dev.alloc(192))
        relay(1, 1, (*arguments, True)).wait()
        with pytest.raises(RaceError, match=r"(?s)byte 64 .*kernel.cu:4.*kernel.cu:6.*may overtake"):
            relay(1, 1, (*arguments, False)).wait()


def test_it_takes_the_cpu_executor_and_refuses_the_other(monkeypatch):
    monkeypatch.setenv("GPUNETIO_CHECK", "1")
    with gpunetio.open("rdma", executor="auto") as dev:
        assert (dev.info.executor, dev.info.executor_reason) == ("cpu", "the race checker needs the cpu executor")
    with pytest.raises(gpunetio.ConfigError, match=r"GPUNETIO_CHECK.*needs the cpu executor"):
        gpunetio.open("rdma", executor="cuda")


def test_a_joined_clock_covers_what_its_parts_do(tmp_path):
    sources = Path(__file__).parents[2] / "csrc"
    files = [Path(__file__).with_name("clock_properties.cpp"), sources / "cpu/check/clock.cpp"]
    subprocess.run(["c++", "-std=c++17", "-O1", f"-I{sources}", *files, "-o", tmp_path / "run"], check=True)
    covered, asked = map(int, subprocess.run([tmp_path / "run"], capture_output=True, check=True).stdout.split())
    assert asked / 10 < covered < asked * 9 / 10


MESSAGES = r"""#include <gpunetio/rdma.cuh>
using namespace gpunetio;
extern "C" __global__ void receive(rdma::Queue q, Buffer bytes, int* out, bool waits) {
    const rdma::Receipt receipt = q.recv(bytes, 8);
    if (waits) q.wait(receipt);
    *out = *bytes.ptr<int>();
    if (waits) out[1] = bytes.ptr<int>()[4];
    else q.wait(receipt);
}
extern "C" __global__ void send(rdma::Queue q, rdma::Remote far, Buffer bytes) {
    q.exclusively([&](auto& own) { own.put(far + 16, bytes, 8); });
    q.wait(q.send(bytes, 8));
}
"""


def test_a_receipt_orders_its_message_and_the_puts_before_it():
    with gpunetio.open("rdma", executor="cpu", check=True, require="send") as dev:
        module, inbox, outbox, out = gpunetio.compile(MESSAGES, dev), dev.alloc(64), dev.alloc(8), dev.alloc(2, "int32")
        here, there = dev.queue(), dev.queue()
        here.connect(there.address)
        there.connect(here.address)
        outbox.write(1)

        def exchange(waits):
            receiver = module.receive(1, 1, (there, inbox, out, waits), stream=dev.stream())
            module.send(1, 1, (here, dev.attach(inbox.descriptor), outbox)).wait()
            receiver.wait()

        exchange(waits=True)
        assert out.read().tolist() == [0x01010101] * 2
        with pytest.raises(RaceError, match=r"(?s)kernel.cu:4.*kernel.cu:6.*until its receipt"):
            exchange(waits=False)


RECEIPTS = r"""#include <gpunetio/rdma.cuh>
using namespace gpunetio;
extern "C" __global__ void send_twice(rdma::Queue q, rdma::Remote far, Buffer out) {
    q.send(out, 8);
    q.put(far, out, 8);
    q.wait(q.send(out, 8));
}
extern "C" __global__ void receive_twice(rdma::Queue q, Buffer target, Buffer in, int* sum, bool faulty) {
    const auto first = q.recv(in, 8), second = q.recv(in + 8, 8);
    for (int naps = 0; naps < 50; ++naps) __nanosleep(1000000);  // all has arrived
    q.wait(first);
    if (faulty) *sum = *target.ptr<int>();
    q.wait(second);
    *sum += *target.ptr<int>();
}
"""


@pytest.mark.parametrize("faulty", [False, True])
def test_a_receipt_covers_only_the_puts_before_its_own_send(faulty):
    with gpunetio.open("rdma", check=True, executor="cpu") as device:
        near, far, module = device.queue(), device.queue(), gpunetio.compile(RECEIPTS, device)
        near.connect(far.address)
        far.connect(near.address)
        out, target, inbox, total = (device.alloc(4, "int32") for _ in range(4))
        launches = [
            module.receive_twice(1, 1, (far, target, inbox, total, faulty), device.stream()),
            module.send_twice(1, 1, (near, device.attach(target.descriptor), out), device.stream()),
        ]
        found = []
        for launch in launches:
            try:
                launch.wait()
            except RaceError as error:
                found += re.findall(r"kernel.cu:(\d+)", str(error))
        assert sorted(found) == ["12", "5"] * faulty


ENDING = r"""#include <gpunetio/rdma.cuh>
using namespace gpunetio;
extern "C" __global__ void post(rdma::Queue q, rdma::Remote dst, Buffer src) { q.wait(q.put(dst, src, 64)); }
extern "C" __global__ void change(char* bytes) { bytes[threadIdx.x] = 1; }
"""
ORDERINGS = {
    "none": None,
    "wait": lambda launch, stream: launch.wait(),
    "done": lambda launch, stream: launch.done(),
    "join": lambda launch, stream: launch.join(stream),
}


@pytest.fixture
def ended():
    """A put's kernel has ended with no wait for it. `change(stream)` writes to the put's source."""
    with gpunetio.open("rdma", executor="cpu", check=True) as dev:
        module, source, target = gpunetio.compile(ENDING, dev), dev.alloc(64), dev.alloc(64)
        here, there = dev.queue(), dev.queue()
        here.connect(there.address)
        there.connect(here.address)
        first = module.post(1, 1, (here, dev.attach(target.descriptor), source), dev.stream())
        while ACTIVITY.settle():
            time.sleep(0.001)
        yield dev, first, lambda stream: module.change(1, 64, (source,), stream).wait()


@pytest.mark.parametrize("ordering", ORDERINGS)
def test_a_launch_that_merely_happened_to_end_orders_nothing(ended, ordering):
    dev, first, change = ended
    stream = dev.stream()
    if ORDERINGS[ordering]:
        ORDERINGS[ordering](first, stream)
    with contextlib.nullcontext() if ORDERINGS[ordering] else pytest.raises(RaceError, match="source may change"):
        change(stream)


def test_a_join_orders_only_its_own_stream(ended):
    dev, first, change = ended
    joined, other = dev.stream(), dev.stream()
    first.join(joined)
    with pytest.raises(RaceError, match="source may change"):
        change(other)
