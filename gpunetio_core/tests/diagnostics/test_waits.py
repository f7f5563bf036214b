"""dev.waits(), and errors that say where."""

import pytest

import gpunetio

from .support import kernels, line_of, local, looped, until


@pytest.fixture
def device():
    with gpunetio.open("rdma", also=["dma"]) as opened:
        yield opened


@pytest.fixture
def hasty():
    with gpunetio.open("rdma", also=["dma"], timeout=0.5) as opened:
        yield opened


def test_a_waiting_kernel_shows_what_it_waits_for_until_that_comes(device):
    queue, signals, module = looped(device), device.signals(8), kernels(device)
    far = device.attach(signals.descriptor)
    queue.signal(far, index=5, add=3).wait()
    assert device.waits() == []
    launch = module.await_signal(2, 64, (queue, signals, 5, 7), device.stream())
    (wait,) = until(device.waits)
    assert (wait.kernel, wait.call, wait.queue) == ("await_signal", "wait_signal", queue)
    assert (wait.file, wait.line) == ("kernels.cu", line_of("await_signal"))
    assert (wait.signal, wait.wanted, wait.seen) == (5, 7, 3)
    assert "signal 5 to reach 7 (it was at 3)" in str(wait)
    until(lambda: device.waits()[0].seconds > wait.seconds + 0.05)
    with pytest.raises(gpunetio.WaitTimeout, match=r"has waited .* signal 5 to reach 7"):
        launch.wait(0)
    queue.signal(far, index=5, add=4).wait()
    launch.wait()
    assert device.waits() == []


def test_waits_that_found_no_room_show_once_others_end(device):
    queue, signals, module = looped(device), device.signals(32), kernels(device)
    far = device.attach(signals.descriptor)
    device.preload()
    launch, ended = module.await_own_signal(1, 32, (queue, signals), device.stream()), set()
    until(lambda: len(device.waits()) == 8)
    while len(ended) < 32:
        for index in until(lambda: {wait.signal for wait in device.waits()} - ended):
            queue.signal(far, index=index).wait()
            ended.add(index)
    launch.wait()


def test_waits_that_come_and_go_are_read_whole(device):
    threads = 256
    queue, signals, module = looped(device), device.signals(threads + 1), kernels(device)
    far = device.attach(signals.descriptor)
    device.preload()
    launch, seen = module.await_briefly(1, threads, (queue, signals), device.stream()), set()
    until(device.waits)
    for _ in range(20_000):
        seen.update((wait.thread, wait.signal, wait.wanted) for wait in device.waits())
    queue.signal(far, index=threads).wait()
    launch.wait()
    assert len(seen) > 8
    assert seen <= {(own, own, own + 1) for own in range(threads)}


@pytest.mark.parametrize("route", ["p2p", "own"])
def test_a_teams_calls_show_the_ranks_that_have_not_come(route):
    with local(4, route) as teams:
        module, memory = kernels(teams[0].device), [team.device.alloc(4, "float32") for team in teams]
        calls = {
            "barrier": lambda team: team.barrier(),
            "all_reduce": lambda team: module.sum_then_meet(1, 64, (team, memory[team.rank], 1, False)),
            "broadcast": lambda team: team.broadcast(memory[team.rank]),
        }
        for number, (name, call) in zip((1, 1, 2), calls.items(), strict=True):
            launches = []
            for team, absent in zip(teams, [(1, 2, 3), (2, 3), (3,), None], strict=True):
                launches.append(call(team))
                if absent:
                    (wait,) = until(lambda absent=absent: [w for w in teams[0].device.waits() if w.ranks == absent])
                    assert (wait.call, wait.number) == (name, number)
                    assert wait.line == (line_of("sum") if name == "all_reduce" else 0)
            for launch in launches:
                launch.wait()
            assert [team.device.waits() for team in teams] == [[]] * 4
        receive = teams[0].recv(memory[0], 2, tag=6)
        (wait,) = until(lambda: [wait for wait in teams[0].device.waits() if wait.ranks])
        assert "a receive of 16 bytes with tag 6, for rank 2" in str(wait)
        teams[2].send(memory[2], 0, tag=6).wait()
        receive.wait()


@pytest.mark.parametrize("backend", [None, "dma"])
def test_a_timeout_names_the_thread_whose_deadline_passed(hasty, backend):
    queue, signals = looped(hasty, backend=backend), hasty.signals(4)
    for _ in range(2):
        with pytest.raises(gpunetio.QueueError) as caught:
            kernels(hasty).one_times_out(2, 64, (queue, signals)).wait()
        assert "Kernel one_times_out was in the wait for signal 3 to reach 9 (it was at 0), on the queue to" in str(
            caught.value
        )
        assert f"at kernels.cu:{line_of('one_times_out')}, in thread 37 of block 1" in str(caught.value)
        queue.reset()
        queue.connect(queue.address)


def test_a_teams_timeout_names_the_first_wait_of_each_launch():
    with local(3, timeout=0.5) as teams:
        signals, module = [team.signals(4) for team in teams], kernels(teams[0].device)
        for peer in (1, 2):
            with pytest.raises(gpunetio.TeamError) as caught:
                module.await_in_a_loop(1, 1, (teams[0], signals[0], peer)).wait()
            words = f"signal 2 to reach 10 (it was at 0), on the queue to rank {peer}, at kernels.cu"
            assert f"{words}:{line_of('await_in_a_loop')}," in str(caught.value)


@pytest.mark.parametrize(
    ("sums", "what", "mark"), [(2, r"collective 1 \(all_reduce of 16 bytes\)", "sum"), (0, "barrier 1", "meet")]
)
def test_a_late_rank_is_named_with_the_call_and_its_line(sums, what, mark):
    with local(2, timeout=1) as teams:
        arguments = teams[0], teams[0].device.alloc(4, "float32"), sums, True
        with pytest.raises(
            gpunetio.TeamError, match=f"rank 1.*Kernel sum_then_meet was in {what}, at kernels.cu:{line_of(mark)},"
        ):
            kernels(teams[0].device).sum_then_meet(1, 32, arguments).wait()


@pytest.mark.parametrize(
    ("count", "words"), [(1, "in flush, .*:{flush},"), (100, "for room in the ring, .*:{put},|in put, .*:{put},")]
)
def test_a_stalled_queue_names_the_post_or_the_flush(count, words):
    with gpunetio.open("rdma", require="fault_injection", timeout=0.5) as device:
        queue, memory = looped(device), device.alloc(64)
        queue.inject(stall=True)
        with pytest.raises(gpunetio.QueueError, match=words.format(flush=line_of("flush"), put=line_of("put"))):
            kernels(device).put_and_flush(1, 1, (queue, device.attach(memory.descriptor), memory, 8, count)).wait()


def test_a_refused_post_gives_its_line(device):
    memory = device.alloc(64)
    with pytest.raises(gpunetio.QueueError, match=f"out of range.*put_and_flush was in put, .*:{line_of('put')},"):
        kernels(device).put_and_flush(1, 32, (looped(device), device.attach(memory.descriptor), memory, 65, 1)).wait()


def test_a_function_can_pass_its_callers_line_on(hasty):
    with pytest.raises(gpunetio.QueueError, match=f"kernels.cu:{line_of('through_a_function')},"):
        kernels(hasty).through_a_function(1, 1, (looped(hasty), hasty.signals())).wait()


def test_a_channels_timeout_gives_the_callers_line(hasty):
    near, far = (gpunetio.Channel(hasty) for _ in range(2))
    near.connect(far.address)
    far.connect(near.address)
    with pytest.raises(gpunetio.QueueError, match=f"Kernel receive was in .*kernels.cu:{line_of('receive')},"):
        kernels(hasty).receive(1, 1, (near, hasty.alloc(64))).wait()


def test_with_no_recorder_kernels_work_and_nothing_pretends_to_know(tmp_path):
    with gpunetio.open("rdma", recorder=False, timeout=0.5) as device:
        queue = looped(device)
        with pytest.raises(gpunetio.QueueError, match=r"timed out.* await_signal was in the wait for a signal,"):
            kernels(device).await_signal(1, 1, (queue, device.signals(), 0, 1)).wait()
        for ask in (device.waits, queue.stats):
            with pytest.raises(gpunetio.UsageError, match="recorder=False"):
                ask()
    with pytest.raises(gpunetio.ConfigError, match="needs the recorder"):
        gpunetio.open("rdma", recorder=False, dump_dir=tmp_path)


@pytest.mark.gpu
def test_a_graphs_kernel_is_named():
    with gpunetio.open("rdma", executor="cuda") as device:
        queue, signals, module = looped(device), device.signals(), kernels(device)
        device.preload()
        stream = device.xp.cuda.Stream(non_blocking=True)
        stream.begin_capture()
        module.await_signal(1, 1, (queue, signals, 0, 1), stream)
        graph = stream.end_capture()
        graph.launch(stream)
        assert [wait.kernel for wait in until(device.waits)] == ["await_signal"]
        queue.signal(device.attach(signals.descriptor)).wait()
        stream.synchronize()
        assert device.waits() == []
