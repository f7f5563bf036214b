"""The program that torchrun starts for each rank. Arguments: the job's folder, and its side as module:class.

It answers the commands of a `Job`, and ends when that hangs up, even in the middle of one."""

import faulthandler
import json
import os
import pkgutil
import queue
import socket
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import gpunetio
from gpunetio_benchmarks.teams.sides.side import Place


class Line:
    """To the job."""

    def __init__(self, path: Path) -> None:
        with socket.socket(socket.AF_UNIX) as end:
            end.connect(str(path))
            self._connection = Connection(end.detach())
        self._received = queue.SimpleQueue[Any]()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, **message: Any) -> None:
        self._connection.send_bytes(json.dumps(message).encode())

    def receive(self) -> Any:
        return self._received.get()

    def gather(self, value: Any) -> list[Any]:
        self.send(gather=value)
        return list(self.receive())

    def _listen(self) -> None:
        try:
            while True:
                self._received.put(json.loads(self._connection.recv_bytes()))
        finally:
            os._exit(0)


def main(folder: Path, side_name: str) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    with (folder / f"{rank}.log").open("a") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    faulthandler.enable()
    line = Line(folder / "socket")
    line.send(rank=rank)
    try:
        side = pkgutil.resolve_name(side_name)(Place(rank, size, line.gather))
        while True:
            command, arguments = line.receive()
            line.send(result=getattr(side, command)(**arguments))
    except Exception as error:
        own = isinstance(error, gpunetio.Error)
        line.send(error=str(error) if own else "".join(traceback.format_exception_only(error)))
        threading.Event().wait()  # were it to exit, torchrun would end the others, and hide who failed first


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
