"""CUDA's Multi-Process Service, without which kernels of different processes take turns on a GPU.

This one is private: only processes that are given its pipe folder use it. It changes no setting of the card."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import gpunetio

CONTROL = "nvidia-cuda-mps-control"
# The daemon detaches, so a shell stays behind to stop it when its input closes, however this process has ended.
KEEPER = f'trap "" PIPE; {CONTROL} -d >&2 </dev/null || exit; echo up; read _; echo quit -t 3 | {CONTROL} >&2'
STOP_SECONDS = 20
RESTART_TRIES = 6
CONNECTIONS = 4  # of a client to the GPU: all clients draw on one pool, and two jobs run at once


class Service:
    def __init__(self, folder: Path, gpu: int, ranks: int) -> None:
        self._log = folder / "keeper.log"
        self._keeper: subprocess.Popen[bytes] | None = None
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._gpu = visible.split(",")[gpu] if visible else str(gpu)
        self._variables = {
            "CUDA_MPS_PIPE_DIRECTORY": str(folder),
            "CUDA_MPS_LOG_DIRECTORY": str(folder),
            "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE": str(100 // ranks),
        }

    def for_clients(self, environment: Mapping[str, str]) -> dict[str, str]:
        """They see the service's one GPU, as number 0."""
        kept = {name: value for name, value in environment.items() if name != "CUDA_VISIBLE_DEVICES"}
        return kept | self._variables | {"CUDA_DEVICE_MAX_CONNECTIONS": str(CONNECTIONS)}

    def start(self) -> None:
        environment = {**os.environ, **self._variables, "CUDA_VISIBLE_DEVICES": self._gpu}
        environment.pop("CUDA_DEVICE_MAX_CONNECTIONS", None)
        with self._log.open("w") as log:
            self._keeper = subprocess.Popen(
                ["sh", "-c", KEEPER],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                start_new_session=True,  # out of the reach of Ctrl-C
            )
        assert self._keeper.stdout
        if not self._keeper.stdout.readline():
            raise gpunetio.Unavailable(f"`{CONTROL} -d` failed: {self._log.read_text(errors='replace').strip()}")

    def restart(self) -> None:
        self.stop()
        for _ in range(RESTART_TRIES - 1):
            with contextlib.suppress(gpunetio.Unavailable):
                return self.start()
            self.stop()
            time.sleep(1)  # the old daemon may hold the folder's lock a little longer
        return self.start()

    def stop(self) -> None:
        if (keeper := self._keeper) is None:
            return
        self._keeper = None
        try:
            keeper.communicate(timeout=STOP_SECONDS)
        except subprocess.TimeoutExpired:
            raise gpunetio.Error(
                f"The Multi-Process Service did not stop in {STOP_SECONDS} s. `nvidia-smi` lists its server: end that."
            ) from None


@contextlib.contextmanager
def running(gpu: int, ranks: int) -> Iterator[Service]:
    """Each of the `ranks` gets an equal share of the SMs."""
    if not shutil.which(CONTROL):
        raise gpunetio.Unavailable(f"{CONTROL} is not on PATH. It comes with the driver, in nvidia-compute-utils.")
    with tempfile.TemporaryDirectory(prefix="gpunetio-mps-", ignore_cleanup_errors=True) as folder:
        service = Service(Path(folder), gpu, ranks)
        try:
            service.start()
            yield service
        finally:
            service.stop()
