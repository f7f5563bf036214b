import dataclasses

import pytest

import gpunetio
from gpunetio.bench import Session, WrongResult
from gpunetio_eth.pcap import benchmark, samples

from .pcap_support import Record, pcap, udp

pytestmark = pytest.mark.thorough


@pytest.fixture
def session():
    with gpunetio.open("rdma") as device:
        yield Session(device, quick=True)


@pytest.mark.parametrize("one", benchmark.BENCHMARKS, ids=lambda one: one.name)
def test_each_gives_figures_beside_its_baseline(session, one):
    rows = list(one.run(session))
    assert rows
    assert all(row.value > 0 and row.baseline > 0 for row in rows), rows


def test_a_wrong_sum_gives_no_figure(session, monkeypatch):
    write = samples.write
    monkeypatch.setattr(samples, "write", lambda *given: dataclasses.replace(write(*given), sum_of_bytes=1))
    with pytest.raises(WrongResult):
        list(benchmark.BENCHMARKS[0].run(session))


def test_memory_does_not_grow_with_the_file(tmp_path):
    small = samples.write(tmp_path / "small.pcap", 7000)
    benchmark.peak_megabytes(small, "cpu")  # the run that compiles may need more
    large = samples.write_sparse(tmp_path / "large.pcap", 2000)
    with large.path.open("ab") as file:  # a million packets, whose number 0 leaves the sum as it is
        file.write(pcap([Record(udp(bytes(4)))])[24:] * 10**6)
    assert benchmark.peak_megabytes(large, "cpu") < benchmark.peak_megabytes(small, "cpu") + 8
