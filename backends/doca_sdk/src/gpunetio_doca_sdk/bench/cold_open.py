"""What a machine with no SDK pays for this backend."""

import importlib.metadata
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator

from gpunetio import Unavailable
from gpunetio.bench import Benchmark, Row, Session, WrongResult
from gpunetio_doca_sdk.bench.turns import medians, not_run
from gpunetio_doca_sdk.sdk.locate import VARIABLE

# If the open left doca_sdk alone, its import and probe are then timed by themselves.
TIME_ONE_OPEN = """
import json, sys, time, gpunetio
from gpunetio.backend import Request

def probe():
    import gpunetio_doca_sdk
    backend = gpunetio_doca_sdk.DocaSdk()
    return list(backend.probe(Request(family="rdma", executor=None, config=backend.config_model(), nic=None)))

start = time.perf_counter()
with gpunetio.open("rdma", backend=sys.argv[1], executor="cpu") as dev:
    opened = time.perf_counter()
    imported = "gpunetio_doca_sdk" in sys.modules
    reasons = [one.reason for one in dev.info.candidates if one.backend == "doca_sdk"]
    if not imported:
        probe()
    print(json.dumps([opened - start, time.perf_counter() - opened, imported, reasons]))
"""


class ColdOpens:
    def __init__(self) -> None:
        unset = (VARIABLE, "GPUNETIO_BACKENDS__DOCA_SDK__", "GPUNETIO_RDMA__")
        self._environment = {name: value for name, value in os.environ.items() if not name.upper().startswith(unset)}
        self._environment["GPUNETIO_CONFIG"] = os.devnull
        self.probes: list[float] = []

    def with_probe(self) -> float:
        seconds, _, _, reasons = self._run("auto")
        if not any(reason.startswith("no DOCA SDK was found") for reason in reasons):
            raise Unavailable("this machine has an SDK")
        return seconds

    def without(self) -> float:
        installed = importlib.metadata.entry_points(group="gpunetio.backends").names
        seconds, probe, imported, _ = self._run(",".join(name for name in installed if name != "doca_sdk"))
        if imported:
            raise WrongResult("Naming the other backends imported doca_sdk, so it is no baseline.")
        self.probes.append(probe)
        return seconds

    def _run(self, backend: str) -> tuple[float, float, bool, list[str]]:
        command = [sys.executable, "-c", TIME_ONE_OPEN, backend]
        result = subprocess.run(command, env=self._environment, capture_output=True, text=True, timeout=120)
        if result.returncode:
            raise WrongResult(f"A new process could not open a device: {result.stderr}")
        seconds, probe, imported, reasons = json.loads(result.stdout)
        return seconds, probe, imported, reasons


def run(session: Session) -> Iterator[Row]:
    opens = ColdOpens()
    try:
        ours, theirs = medians(session, opens.with_probe, opens.without)
    except Unavailable as error:
        yield not_run("", str(error))
    else:
        yield Row("a whole open", ours * 1e3, "ms", baseline=theirs * 1e3)
        yield Row("import and probe alone", statistics.median(opens.probes) * 1e3, "ms")


BENCHMARK = Benchmark(
    "sdk-probe",
    "The first open() of a new process on the cpu executor, with no DOCA SDK to find; and doca_sdk's share of it.",
    "an open that names every other backend, and so never imports doca_sdk",
    run,
)
