"""Talks to a child process, in lines."""

import subprocess

import pytest

from gpunetio_conformance.script import PATIENCE

Child = subprocess.Popen[bytes]


def hear(child: Child) -> str:
    assert child.stdout
    if not (line := child.stdout.readline()):
        pytest.fail(f"The child process ended early:\n{child.communicate()[1].decode()}")
    return line.decode().strip()


def tell(child: Child, line: str) -> None:
    assert child.stdin
    child.stdin.write(f"{line}\n".encode())
    child.stdin.flush()


def ends(child: Child, status: int = 0, seconds: float = PATIENCE) -> str:
    """Checks its exit status, and returns its stderr."""
    errors = child.communicate(timeout=seconds)[1].decode()
    assert child.returncode == status, errors
    return errors
