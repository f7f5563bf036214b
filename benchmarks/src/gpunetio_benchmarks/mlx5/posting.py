"""The GPU's own cost of posting, with a second kernel standing in for the card."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy

import gpunetio
from gpunetio import rdma
from gpunetio.backend import MemoryKind
from gpunetio_benchmarks.harness import Benchmark, Figure, Row, Session, verify
from gpunetio_benchmarks.mlx5.stand_in import NUMBER, REMOTE_BASE, StandInDevice, open_stand_in
from gpunetio_benchmarks.rig import elapsed

HERE = Path(__file__).parent
DEPTH, MESSAGE = 4096, 64
TALLY_WORDS = 5  # as in posting.cuh
NVIDIA_HEADERS = "nvidia/nccl/include/nccl_device/gin/gdaki/doca_gpunetio"
NVIDIA_QUEUE_BYTES = 1024
TARGET_SECONDS = 0.03  # of one run, whichever side is posting


class Case(NamedTuple):
    blocks: int
    threads: int
    is_shared: bool = True  # else each block has a queue of its own
    waits: bool = False  # for each post

    @property
    def queues(self) -> int:
        return 1 if self.is_shared else self.blocks

    def our_forms(self) -> list[str]:
        """The kernels of posting.cu that are correct for it, the quickest last."""
        return ["shared_waiting" if self.waits else "shared", *self._exclusive_forms()]

    def _exclusive_forms(self) -> list[str]:
        scope = "waiting" if self.waits else {1: "thread", 32: "warp"}.get(self.threads)
        return [f"exclusive_{scope}"] if scope and not self.is_shared else []

    def nvidias_forms(self) -> list[str]:
        """The kernels of nvidia.cuh that are correct for it."""
        scopes = ["waiting"] if self.waits else ["thread", "warp"][: 1 + (self.threads >= 32)]
        forms = [f"{mode}_{scope}" for mode in ("gpu", "block")[: 2 - self.is_shared] for scope in scopes]
        return forms + self._exclusive_forms()


SHARED = [Case(*shape) for shape in ((1, 1), (1, 32), (1, 512), (4, 256), (16, 256))]
OWN = [Case(blocks, threads, is_shared=False) for threads in (1, 32, 256) for blocks in (1, 16, 128)]
LATENCY = Case(1, 1, is_shared=False, waits=True)

Poster = Callable[[Case, int, gpunetio.Buffer, gpunetio.Stream], gpunetio.Launch]


def address_sum(threads: int, rounds: int) -> int:
    """Of the remote addresses that a stand-in should see, when each thread writes its own message in every round."""
    return rounds * (threads * REMOTE_BASE + MESSAGE * threads * (threads - 1) // 2) % 2**64


def nvidia_options() -> list[str] | None:
    """How to compile nvidia.cuh, if NVIDIA's headers are installed. It gets all the registers that it wants."""
    found = next((folder for entry in sys.path if (folder := Path(entry, NVIDIA_HEADERS)).is_dir()), None)
    return [f"-I{HERE / 'nvrtc_headers'}", f"-I{found}", "-std=c++20", "-maxrregcount=255", "-w"] if found else None


class Rig:
    """Rings, and the stand-in that drains them, for either side to post to."""

    def __init__(self, session: Session, device: rdma.Device, driver: StandInDevice, cases: list[Case]) -> None:
        self._session, self._device = session, device
        self._module = gpunetio.compile(HERE / "posting.cu", device)
        self._queues = [device.queue(DEPTH) for _ in range(max(case.queues for case in cases))]
        self._doorbells = [queue.doorbell for queue in driver.queues]
        self._memory = device.alloc((len(self._queues), 4), "uint64", memory=session.own_memory)
        parts = "send_wqes", "send_cqes", "send_record"
        self._memory.write([[*map(queue.rings.address, parts), queue.doorbell.address] for queue in driver.queues])
        most_threads = max(case.blocks * case.threads for case in cases)
        self._buffer = device.alloc(MESSAGE * most_threads, memory=session.own_memory)
        self._remote = device.attach(self._buffer.descriptor)
        self._streams = device.stream(), device.stream()

    def ours(self, form: str, module: gpunetio.Module | None = None) -> Poster:
        def post(case: Case, rounds: int, tally: gpunetio.Buffer, stream: gpunetio.Stream) -> gpunetio.Launch:
            arguments = self._device.table(self._queues[: case.queues]), self._remote, self._buffer, rounds, tally
            return (module or self._module)[form](case.blocks, case.threads, arguments, stream)

        return post

    def nvidias(self, module: gpunetio.Module, form: str) -> Poster:
        def post(case: Case, rounds: int, tally: gpunetio.Buffer, stream: gpunetio.Stream) -> gpunetio.Launch:
            qps = self._device.alloc(NVIDIA_QUEUE_BYTES * case.queues, memory="gpu")
            module.prepare(case.queues, 1, (qps, self._memory, DEPTH, NUMBER), stream).wait()
            return module[form](case.blocks, case.threads, (qps, case.queues, REMOTE_BASE, rounds, tally), stream)

        return post

    def side(self, poster: Poster, case: Case) -> Callable[[], float]:
        """Each run of it gives the microseconds that a post takes, over all threads."""
        rounds = self.rounds(poster, case)
        return lambda: self.seconds(poster, case, rounds) * 1e6 / (case.blocks * case.threads * rounds)

    def rounds(self, poster: Poster, case: Case) -> int:
        """How many make a run of about TARGET_SECONDS."""
        threads = case.blocks * case.threads // case.queues
        trial = 2 if self._session.quick else max(2, 2 * DEPTH // threads // (1 if self._session.on_gpu else 2))
        seconds = self.seconds(poster, case, trial)
        return trial if self._session.quick else max(trial, int(trial * TARGET_SECONDS / seconds))

    def seconds(self, poster: Poster, case: Case, rounds: int) -> float:
        threads, session = case.blocks * case.threads, self._session
        each = threads * rounds // case.queues
        for queue in self._queues[: case.queues]:
            queue.reset()
            queue.connect(queue.address)
        with self._device.alloc(TALLY_WORDS, "uint64", memory=session.own_memory) as tally:
            arguments = self._memory, DEPTH, NUMBER, each, int(self._device.timeout * 1e9), case.waits, tally
            card_threads = (1024 if case.is_shared else max(32, case.threads)) if session.on_gpu else 1
            card = self._module.card(case.queues, card_threads, arguments, self._streams[0])
            poster(case, rounds, tally, self._streams[1]).wait()
            card.wait()
            start, end, completed, faulty, addresses = tally.read()
        verify("number of WQEs announced", completed, threads * rounds)
        verify("number of malformed WQEs", faulty, 0)
        verify("sum of remote addresses", addresses, numpy.uint64(address_sum(threads, rounds)))
        rung = [
            int.from_bytes(doorbell.word.read(1, 2).tobytes(), "big") for doorbell in self._doorbells[: case.queues]
        ]
        verify("index in the last doorbell", rung, [each % 2**16] * case.queues)
        return elapsed(start, end)


def _nvidia_module(session: Session, device: rdma.Device) -> tuple[gpunetio.Module | None, str]:
    if not session.on_gpu:
        return None, "NVIDIA's code needs a GPU"
    options = nvidia_options()
    remedy = 'no baseline: pip install "nvidia-nccl-cu13>=2.32.7"'
    try:
        return (gpunetio.compile(HERE / "nvidia.cuh", device, options=options), "") if options else (None, remedy)
    except gpunetio.CompileError:
        return None, f"{remedy}; the headers that are installed do not compile"


def _race(session: Session, rig: Rig, nvidia: gpunetio.Module | None, case: Case) -> dict[str, Figure]:
    posters = {form: rig.nvidias(nvidia, form) for form in case.nvidias_forms()} if nvidia else {}
    posters |= {f"our {form}": rig.ours(form) for form in case.our_forms()}
    sides = {name: rig.side(poster, case) for name, poster in posters.items()}
    return session.measure(sides if case.waits else {name: _inverse(side) for name, side in sides.items()})


def _inverse(side: Callable[[], float]) -> Callable[[], float]:
    return lambda: 1 / side()


def run(session: Session) -> Iterator[Row]:
    own = [case for case in OWN if case.blocks <= (128 if session.on_gpu and not session.quick else 1)]
    best = session.own_memory
    programme: list[tuple[MemoryKind, MemoryKind, list[Case]]] = [(best, "host", [*SHARED, *own])]
    # The stand-in starts a lone put at its doorbell. Polling that over the bus would round the time up to whole trips.
    programme.append((best, best, [LATENCY]))
    if best != "host":
        programme.append(("host", "host", SHARED))
    for kind, register, cases in programme:
        driver = StandInDevice(kind, register)
        with open_stand_in(session, driver) as device:
            nvidia, note = _nvidia_module(session, device)
            rig = Rig(session, device, driver, cases)
            for case in cases:
                figures = _race(session, rig, nvidia, case)
                ours, theirs = figures.pop(f"our {case.our_forms()[-1]}"), case.nvidias_forms() * bool(nvidia)
                sharing = "one queue" if case.is_shared else "a queue for each block"
                yield Row(
                    "a put and its completion" if case.waits else f"{case.blocks}x{case.threads}",
                    ours,
                    "us" if case.waits else "M/s",
                    baseline=(min if case.waits else max)((figures[form] for form in theirs), default=None),
                    series=f"stand-in, {'one thread' if case.waits else sharing}, rings in {kind} memory",
                    note=note or ", ".join(f"{form} {figure:.3g}" for form, figure in figures.items()),
                )


POSTING = Benchmark(
    "posting",
    "64 B writes by blocks x threads, with a card's doorbell sequence. A second kernel stands in for the card: it "
    "checks each WQE, completes those that ask, and moves no payload. This is the cost of posting alone.",
    "NVIDIA's open GPUNetIO put, in its best scope, and with a queue for each block in its best sharing mode",
    run,
)
