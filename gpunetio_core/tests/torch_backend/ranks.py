"""Runs a test's body on every rank of a new world. The processes outlast it, since importing torch is slow."""

import functools
import importlib
import inspect
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path

SIZE = 3
LEFT = 77  # the exit status of a rank whose test ends it


def on_ranks(body=None, *, timeout=60, joins=True, loses=()):
    """With `joins`, each rank is in a world with that `timeout`. The ranks in `loses` need not return."""
    if body is None:
        return functools.partial(on_ranks, timeout=timeout, joins=joins, loses=loses)

    def test(ranks, **arguments):
        path = Path(inspect.getfile(body))
        module = path.stem if path.parent == Path(__file__).parent else body.__module__
        ranks.run(module, body.__name__, arguments, timeout if joins else None, loses)

    own = inspect.Parameter("ranks", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    test.__signature__ = inspect.Signature([own, *inspect.signature(body).parameters.values()])
    test.body, test.__doc__ = body, body.__doc__
    return test


def leave():
    """As a crash does."""
    os._exit(LEFT)


class Ranks:
    seconds = 280  # for one test, which may have to compile

    def __init__(self, size=SIZE, **variables):
        self._size, self._variables, self._processes = size, variables, {}

    def run(self, module, name, arguments, timeout=None, loses=()):
        """Gives what each rank's function returned."""
        with tempfile.TemporaryDirectory() as folder:
            for rank in range(self._size):
                self._line(rank).send((module, name, arguments, folder, timeout))
            try:
                return self._await_answers([rank for rank in range(self._size) if rank not in loses])
            except BaseException:
                loses = range(self._size)
                raise
            finally:
                self.end(loses)

    def end(self, ranks=None):
        for rank in list(self._processes) if ranks is None else ranks:
            process, line = self._processes.pop(rank)
            process.kill()
            process.wait()
            line.close()

    def _await_answers(self, ranks):
        waiting, end = {self._line(rank): rank for rank in ranks}, time.monotonic() + self.seconds
        faults, results = [], {}
        while waiting and (ready := wait(list(waiting), max(end - time.monotonic(), 0))):
            for line in ready:
                rank = waiting.pop(line)
                try:
                    fault, results[rank] = line.recv()
                except (EOFError, OSError):
                    fault = f"It ended with the status {self._processes[rank][0].wait()}."
                if fault:
                    faults.append(f"Rank {rank}: {fault}")
                    end = min(end, time.monotonic() + 1)
        for rank in waiting.values():  # it then prints where it was
            self._processes[rank][0].send_signal(signal.SIGABRT)
            self._processes[rank][0].wait()
        assert not faults, "\n".join(faults)
        assert not waiting, f"No answer from the ranks {sorted(waiting.values())}."
        return [results[rank] for rank in ranks]

    def _line(self, rank):
        if rank not in self._processes:
            ours, theirs = Pipe()
            place = {"RANK": str(rank), "WORLD_SIZE": str(self._size), "GLOO_SOCKET_IFNAME": "lo"}
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-X", "faulthandler", __file__, str(theirs.fileno())],
                    env=os.environ | place | {"OMP_NUM_THREADS": "1"} | self._variables,
                    pass_fds=[theirs.fileno()],
                )
            self._processes[rank] = process, ours
        return self._processes[rank][1]


def join(timeout, name="store", **keywords):
    """The store is a file in the test's own folder."""
    import torch.distributed as dist

    place = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    store = f"file://{os.environ['TEMP_DIR']}/{name}"
    dist.init_process_group(
        **{"backend": "gpunetio", "init_method": store, "timeout": timedelta(seconds=timeout)} | place | keywords
    )


def serve(line):
    import torch.distributed as dist

    import gpunetio.torch  # noqa: F401

    while True:
        module, name, arguments, os.environ["TEMP_DIR"], timeout = line.recv()
        try:
            body = getattr(importlib.import_module(module if "." in module else f"torch_backend.{module}"), name)
            dist.distributed_c10d._world.group_count = 0  # a start that failed has used a name up
            if timeout:
                join(timeout)
            result = getattr(body, "body", body)(**arguments)
            if dist.is_initialized():
                dist.destroy_process_group()
            line.send((None, result))
        except BaseException:
            line.send((traceback.format_exc(), None))


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])
    serve(Connection(int(sys.argv[1])))
