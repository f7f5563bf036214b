"""What reads the flight recorder: dumps, their explanation, and traces."""

from gpunetio._core.device import Device
from gpunetio._diagnostics.dumps.writing import Dumper
from gpunetio._diagnostics.traces.tracing import Trace


def observe(device: Device) -> None:
    """Called under CONTROL, for one that has just opened."""
    if folder := device._config.dump_dir:
        device._observers[Dumper(device, folder)] = None
    if Trace.current:
        Trace.current.add(device)
