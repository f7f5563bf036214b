"""Where the native writer's bytes go: straight into a file, or by a thread that compresses them or waits on a pipe."""

import contextlib
import errno
import os
import threading
from collections.abc import Callable
from typing import Any

from gpunetio_eth.pcap import pipes
from gpunetio_eth.pcap.compression import Compression

PATIENCE = 30  # seconds, as it closes, in which a pipe's reader takes nothing


class Direct:
    is_pipe = False
    error: OSError | None = None

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor

    def close(self) -> None:
        os.close(self.descriptor)


class Relayed:
    """The thread calls `open_target`, which may wait for a pipe's reader. Its `error` breaks the pipe `descriptor`."""

    is_pipe = True

    def __init__(self, open_target: Callable[[], int], compression: Compression | None) -> None:
        self.error: OSError | None = None
        self._moved = 0
        reading, self.descriptor = pipes.make()
        os.set_blocking(self.descriptor, False)
        arguments = reading, open_target, compression
        self._thread = threading.Thread(target=self._run, args=arguments, name="gpunetio-sink", daemon=True)
        self._thread.start()

    def close(self) -> None:
        os.close(self.descriptor)
        moved = None
        while self._thread.is_alive() and moved != self._moved:
            moved = self._moved
            self._thread.join(PATIENCE)
        if self._thread.is_alive():
            self.error = stalled()

    def _run(self, reading: int, open_target: Callable[[], int], compression: Compression | None) -> None:
        try:
            with contextlib.ExitStack() as files:
                file: Any = files.enter_context(open(open_target(), "wb"))
                if compression and compression.open:
                    file = files.enter_context(compression.open(file, "wb"))
                while data := os.read(reading, pipes.PIPE_BYTES):
                    file.write(data)
                    if not compression:
                        file.flush()
                    self._moved += len(data)
        except OSError as error:
            self.error = error
        finally:
            os.close(reading)


def stalled() -> OSError:
    return OSError(errno.ETIMEDOUT, f"nobody has read it for {PATIENCE} s")


Output = Direct | Relayed
