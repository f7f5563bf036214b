"""What PyTorch builds on a group, and what a long job needs of it."""

import copy
import gc
import os
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gpunetio.torch

from .ranks import SIZE, join, on_ranks
from .support import assert_same, assert_works, everyone

pytestmark = pytest.mark.slow


def network(device):
    torch.manual_seed(0)
    layers = torch.nn.Linear(8, 300), torch.nn.Tanh(), torch.nn.Linear(300, 300), torch.nn.Linear(300, 1)
    return torch.nn.Sequential(*layers).to(device)


def assert_trains_as_one_process(alone, together, device, tolerance=1e-5):
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in (alone, together)]
    for seed in range(4):
        batches = everyone((4, 8), device=device, seed=seed)
        outputs = alone(torch.cat(batches)), together(batches[dist.get_rank()])
        torch.testing.assert_close(outputs[1], outputs[0].chunk(SIZE)[dist.get_rank()], atol=tolerance, rtol=tolerance)
        for output, optimizer in zip(outputs, optimizers, strict=True):
            optimizer.zero_grad()
            output.square().mean().backward()
            optimizer.step()


@pytest.mark.parametrize("compresses", [False, True])
@on_ranks
def test_ddp(device, compresses):
    model = DistributedDataParallel(network(device), bucket_cap_mb=0.01, find_unused_parameters=compresses)
    if compresses:
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    assert_trains_as_one_process(network(device), model, device, 1e-3 if compresses else 1e-5)


@on_ranks
def test_fsdp2_and_its_checkpoints(device):
    import torch.distributed.checkpoint as checkpoint

    model, mesh = network(device), init_device_mesh(device, (SIZE,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    assert_trains_as_one_process(network(device), model, device)
    saved, folder = copy.deepcopy(model.state_dict()), Path(os.environ["TEMP_DIR"], "checkpoint")
    checkpoint.async_save(saved, checkpoint_id=folder).result()
    loaded = {name: torch.zeros_like(tensor) for name, tensor in saved.items()}
    checkpoint.load(loaded, checkpoint_id=folder)
    assert_same(*([tensor.full_tensor() + 0 for tensor in state.values()] for state in (loaded, saved)))


@on_ranks
def test_a_pipeline(device):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, whole, (batch, *_) = dist.get_rank(), network(device), everyone((12, 8), device=device)
    stages, target = (whole[:2], whole[2], whole[3]), torch.zeros(12, 1, device=device)
    own, loss = copy.deepcopy(stages[rank]), torch.nn.functional.mse_loss
    schedule = Schedule1F1B(PipelineStage(own, rank, SIZE, batch.device), n_microbatches=4, loss_fn=loss)
    schedule.step(*[batch] * (rank == 0), target=target)
    own.zero_grad()  # the first step also finds the shapes out
    schedule.step(*[batch] * (rank == 0), target=target)
    loss(whole(batch), target).backward()
    torch.testing.assert_close(*([weight.grad for weight in one.parameters()] for one in (own, stages[rank])))


@on_ranks
def test_compiled_code(device):
    world, given = dist.group.WORLD, everyone((SIZE, 16), device=device)

    def program(x):
        dist.all_reduce(doubled := x * 2)
        return functional.reduce_scatter_tensor(functional.all_gather_tensor(doubled + 1, 0, world), "max", 0, world)

    # Inductor's C++ takes a minute to build, and makes the same calls.
    options = {"backend": "aot_eager"} if device == "cpu" else {"mode": "reduce-overhead"}
    compiled = torch.compile(program, fullgraph=True, **options)
    for scale in range(4):
        assert_same(compiled(given[dist.get_rank()] * scale) + 0, 2 * scale * sum(given) + 1)
    torch.compiler.reset()

    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(x := torch.ones(2_000_000, device=device), async_op=True)
        assert torch.ops._c10d_functional.wait_tensor(x).eq(SIZE).all()


@on_ranks
def test_compiled_ddp(device):
    model = torch.compile(DistributedDataParallel(network(device), static_graph=True), backend="eager")
    assert_trains_as_one_process(network(device), model, device)
    torch.compiler.reset()


@on_ranks
def test_ddp_with_ranks_that_run_out_of_input(device):
    model = DistributedDataParallel(torch.nn.Linear(2, 1, bias=False, device=device))
    with model.join(divide_by_initial_world_size=False):
        for _ in range(2 + 2 * dist.get_rank()):
            model.zero_grad()
            model(torch.full((2,), 6.0, device=device)).backward()
            assert model.module.weight.grad.tolist() == [[6, 6]]
    assert_works(device)


@on_ranks
def test_the_profiler_shows_each_call(device):
    x = torch.ones(3, device=device)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(2):
            dist.all_reduce(x)
        dist.broadcast(x, 0, async_op=True).wait()
        dist.barrier()
    ours = [(event.name, event.is_async) for event in profile.events() if event.name.startswith("gpunetio:")]
    assert ours == [("gpunetio:all_reduce", False)] * 2 + [("gpunetio:broadcast", True)]


@on_ranks
def test_a_sum_does_not_depend_on_its_batch(device):
    rows = torch.randn(30_000, 96, generator=torch.Generator().manual_seed(dist.get_rank())).to(device)
    dist.all_reduce(whole := rows.clone())
    for count in (1, 7, 400, 2_001):
        dist.all_reduce(some := rows[-count:].clone())
        assert torch.equal(some, whole[-count:])


def memory_in_use(device):
    dist.barrier()
    gc.collect()
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    used = -torch.cuda.mem_get_info()[0] if device == "cuda" else 0
    dist.barrier()
    return tracemalloc.get_traced_memory()[0], resident, used


@on_ranks
def test_memory_does_not_grow_with_the_number_of_sizes(device):
    """Ranks that share a GPU take turns on it, so it gets fewer."""
    usual = 200 if device == "cpu" else 60
    source, target = torch.zeros(2, SIZE * 11 * usual, device=device)

    def after(sizes):
        for size in sizes:
            dist.all_reduce(source[:size], async_op=True).wait()
            dist.all_to_all_single(target[: SIZE * size], source[: SIZE * size])
        return memory_in_use(device)

    after([11 * usual] * 100)
    tracemalloc.start()
    before, later = after(range(usual)), after(range(usual, 11 * usual))
    tracemalloc.stop()
    growth = [second - first for first, second in zip(before, later, strict=True)]
    assert growth[0] < 2 << 20, growth  # Python's own objects
    assert growth[1] < 8 << 20, growth
    assert growth[2] <= 0 or device == "cpu", growth


@on_ranks
def test_a_subgroup_adds_no_connection(device):
    def connections():
        sockets = [fd for fd in Path("/proc/self/fd").iterdir() if fd.is_socket()]
        return len(gpunetio.torch.team(device=device).device._queues), len(sockets)

    assert_works(device)
    before, groups = connections(), [dist.new_group() for _ in range(40)]
    for group in groups:
        assert_works(device, group)
    assert connections() == before


@on_ranks(joins=False)
def test_groups_leave_no_thread_or_file_behind():
    def held():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), len(gpunetio._core.device_state.OPEN)

    counts = []
    for number in range(4):
        join(60, str(number))
        assert_works("cpu", dist.new_group())
        dist.destroy_process_group()
        counts.append(held())
    assert counts[-1] <= counts[0]
    assert counts[-1][1] == 0


@pytest.mark.gpu
@on_ranks(joins=False)
def test_a_device_id_is_taken():
    join(60, device_id=torch.device("cuda", 0))
    assert gpunetio.torch.team().device.info.gpu == 0
    assert_works("cuda", init_device_mesh("cuda", (1, SIZE)).get_group(1))


ENDING = """
import sys, time, torch, torch.distributed as dist, gpunetio.torch
rank = int(sys.argv[1])
dist.init_process_group("gpunetio", init_method=f"file://{sys.argv[2]}/store", rank=rank, world_size=2)
x = torch.ones(100_000, device=sys.argv[3])
time.sleep(rank)
future = dist.all_reduce(x, async_op=True).get_future()
if rank:
    print(future.wait()[0].unique().tolist())
    dist.barrier()
"""


def test_a_program_that_just_ends_first_finishes_its_calls(device, tmp_path):
    commands = [[sys.executable, "-c", ENDING, rank, tmp_path, device] for rank in "01"]
    first, second = (subprocess.Popen(c, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for c in commands)
    try:
        (_, quiet), (printed, complaint) = first.communicate(timeout=200), second.communicate(timeout=60)
    finally:
        first.kill()
        second.kill()
    assert (first.returncode, quiet, printed) == (0, "", "[2.0]\n")
    assert second.returncode == 1
    assert "DistBackendError: barrier failed on rank 1. The group lost rank 0." in complaint


def test_only_the_backend_imports_torch_and_its_entry_point_registers_it():
    program = """
import sys, importlib.metadata, gpunetio
assert "torch" not in sys.modules
import torch.distributed as dist
if __import__("torch").__version__ < "2.14":
    (entry,) = importlib.metadata.entry_points(group="torch.distributed.backends", name="gpunetio")
    entry.load()()
dist.init_process_group("gpunetio", store=dist.HashStore(), rank=0, world_size=1)
print(dist.get_backend())
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, timeout=200) == "gpunetio\n"
