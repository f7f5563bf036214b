"""The manual's example: verified writes, reads, sends and signals, both ways, with a peer in plain pyverbs."""

import ipaddress
import runpy
from pathlib import Path

import pytest

from .wires import GIDS, packets_on_the_wire

EXAMPLE = Path(__file__).parents[4] / "docs/examples/rc"
DEBIAN_PYTHON = "/usr/bin/python3"  # pyverbs is built for it, and it has no gpunetio


@pytest.mark.parametrize("kind", GIDS)
def test_data_arrives_both_ways(kind, start, monkeypatch, capsys):
    index, gid = GIDS[kind]
    monkeypatch.setenv("GPUNETIO_BACKENDS__VERBS_OPEN__GID_INDEX", "auto" if kind == "ipv4" else str(index))
    peer = start(DEBIAN_PYTHON, "-I", EXAMPLE / "pyverbs_end.py", "rxe1", index, "127.0.0.1", 0)
    port = peer.stdout.readline().removeprefix("listening on port ")
    before = packets_on_the_wire()

    runpy.run_path(EXAMPLE / "gpunetio_end.py")["main"]("127.0.0.1", port)

    assert "through proxy on rxe0:1" in capsys.readouterr().out
    said = peer.communicate()[0]
    assert peer.returncode == 0, said
    assert ipaddress.IPv6Address(said.split()[-1]) == ipaddress.IPv6Address(gid)
    assert packets_on_the_wire() - before >= 6 * 5  # six transfers, each of five MTUs
