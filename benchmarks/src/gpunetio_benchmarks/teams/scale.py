"""team-scale. It counts what no public call tells, so it reads the soft driver's rings and the core's memory."""

import contextlib
import ctypes
import gc
import importlib.util
import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import gpunetio
from gpunetio._runtime.executor import Memory
from gpunetio_benchmarks.harness import Benchmark, Row, Session, not_run
from gpunetio_benchmarks.teams.sides.side import KIB, MIB, Operands
from gpunetio_verbs_open.soft.queue import SoftQueue
from gpunetio_verbs_open.wqe.formats import WQE_BYTES

LAYOUTS, QUICK_LAYOUTS = ((8, 8), (80, 80), (80, 10)), ((4, 4), (8, 2))  # ranks and hosts
SOFT: dict[str, Any] = {"backend": "verbs_open", "backends": {"verbs_open": {"driver": "soft"}}, "nic": "auto"}
TIMEOUT = 600  # seconds: the ranks may far outnumber the cores
OPCODE_AT, RDMA_READ = 3, 0x10  # of a WQE's control segment, as in rdma-core's mlx5dv.h


class CountingStore:
    """Passes every call on to a torch store, and notes the most keys that it has held."""

    def __init__(self, store: Any) -> None:
        self._store, self._lock, self.most_keys = store, threading.Lock(), 0

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._store, name)

        def counted(*arguments: Any) -> Any:
            with self._lock:  # so that no deletion hides a peak
                result = method(*arguments)
                self.most_keys = max(self.most_keys, self._store.num_keys())
            return result

        return counted


def network_queues(device: gpunetio.Device) -> list[SoftQueue]:
    return [queue._driver for queue in device._queues if isinstance(queue._driver, SoftQueue)]


class Posts:
    """What a device has rung on its network queues since this was made."""

    def __init__(self, device: gpunetio.Device) -> None:
        self._starts = {queue: self._end(queue) for queue in network_queues(device)}

    def writes(self) -> int:
        """All WQEs but the RDMA READs, by which a rank watches a peer's heartbeat for as long as it waits."""
        count = 0
        for queue, start in self._starts.items():
            if (end := self._end(queue)) - start > queue.depth:
                raise gpunetio.Error("One call went round a queue's ring, so it cannot be counted. Use an idler host.")
            opcodes = queue._rings.address("send_wqes") + OPCODE_AT
            for index in range(start, end):
                count += ctypes.c_uint8.from_address(opcodes + index % queue.depth * WQE_BYTES).value != RDMA_READ
        return count

    @staticmethod
    def _end(queue: SoftQueue) -> int:
        return ctypes.c_uint32.from_address(queue._doorbell.host_address).value


def live_memory() -> list[Memory]:
    gc.collect()
    return [one for one in gc.get_objects() if type(one) is Memory]


def bytes_covered(memories: Sequence[Memory]) -> int:
    """A byte that several ranks map counts once."""
    total = reached = 0
    for start, end in sorted((one.address, one.address + one.nbytes) for one in memories):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def _wqes(teams: Sequence[gpunetio.Team], call: Callable[[], object]) -> list[int]:
    """By each rank."""
    posts = [Posts(team.device) for team in teams]
    call()
    return [one.writes() for one in posts]


def _count(store: CountingStore, size: int, hosts: int) -> Iterator[Row]:
    case, each = f"{size} ranks on {hosts} hosts", size // hosts
    p2p: Any = each > 1 and [list(range(first, first + each)) for first in range(0, size, each)]
    operands = Operands(0, size, KIB)
    with contextlib.ExitStack() as stack:
        pool = stack.enter_context(ThreadPoolExecutor(size))
        devices = [
            stack.enter_context(gpunetio.open("rdma", executor="cpu", timeout=TIMEOUT, **SOFT)) for _ in range(size)
        ]
        streams, earlier = [device.stream() for device in devices], set(live_memory())

        def join(rank: int) -> gpunetio.Team:
            return gpunetio.Team(devices[rank], store, rank=rank, size=size, p2p=p2p)

        def barrier() -> None:
            for launch in [team.barrier(stream) for team, stream in zip(teams, streams, strict=True)]:
                launch.wait()

        def all_reduce() -> None:
            for buffer, values in zip(data, operands.of_rank, strict=True):
                buffer.write(values)
            for launch in [team.all_reduce(data[team.rank], "sum", streams[team.rank]) for team in teams]:
                launch.wait()
            for rank, buffer in enumerate(data):
                operands.verify_bits(f"sum at rank {rank}", buffer.read(), 1)

        teams = list(pool.map(join, range(size)))
        data = list(pool.map(lambda team: team.alloc(KIB, "float32"), teams))
        for series, call in (("WQEs for a barrier", barrier), ("WQEs for an all-reduce of 4 KiB", all_reduce)):
            first, _, third = (_wqes(teams, call) for _ in range(3))  # a word that has not changed is not sent again
            note = f"the busiest rank, in a third call ({max(first)} in the first); mean {statistics.mean(third):.1f}"
            yield Row(case, max(third), "WQEs", series=series, note=note)
        yield Row(case, store.most_keys, "keys", series="store's peak", note=f"{store.most_keys / size:.1f} a rank")
        nbytes = bytes_covered([memory for memory in live_memory() if memory not in earlier])
        queues = [queue for device in devices for queue in network_queues(device)]
        rings = bytes_covered([one for device in devices for queue in device._queues for one in queue._memory])
        note = f"the mean; {rings / size / MIB:.2f} MiB is queues, of which {len(queues) / size:g} use the network"
        yield Row(case, nbytes / size / MIB, "MiB", series="a rank's memory", note=note)


def _run(session: Session) -> Iterator[Row]:
    if not importlib.util.find_spec("torch"):
        yield not_run("It counts the keys of a torch.distributed store: pip install torch.")
        return
    from torch.distributed import HashStore

    for size, hosts in QUICK_LAYOUTS if session.quick else LAYOUTS:
        yield from _count(CountingStore(HashStore()), size, hosts)


BENCHMARK = Benchmark(
    "team-scale",
    "Counts, not times: the WQEs that a rank posts to the network for one call, less its reads of heartbeats; the most "
    "keys in the store during Team() and an alloc; and the memory that a team allocates for its kernels and queues, at "
    "the default depth.",
    "none",
    _run,
    runs_on="ranks in one process, on the cpu executor, over p2p within a host and verbs_open/soft between hosts",
    echoes=True,
)
