import contextlib
import json
import time
from pathlib import Path

import gpunetio
from gpunetio.cli._main import main

from ..team.support import local as local

KERNELS = Path(__file__).with_name("kernels.cu")


def line_of(name):
    (number,) = (n for n, line in enumerate(KERNELS.read_text().split("\n"), 1) if line.endswith(f"// {name}"))
    return number


def kernels(device):
    return gpunetio.compile(KERNELS, device)


def looped(device, depth=64, **keywords):
    queue = device.queue(depth, **keywords)
    queue.connect(queue.address)
    return queue


def until(find):
    end = time.monotonic() + 60
    while not (found := find()):
        assert time.monotonic() < end
        time.sleep(0.01)
    return found


def wait_quietly(launches):
    for launch in list(launches):
        with contextlib.suppress(gpunetio.QueueError):
            launch.wait()


def explained(capsys, folder):
    """The findings as (kind, ranks), and the text."""
    capsys.readouterr()
    main(["explain", str(folder), "--json"])
    findings = json.loads(capsys.readouterr().out)["findings"]
    main(["explain", str(folder)])
    return [(one["kind"], one["ranks"]) for one in findings], capsys.readouterr().out
