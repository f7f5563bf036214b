"""With no way to reach other hosts, errors and doctor say how to get one."""

import json

import pytest

import gpunetio
from gpunetio import _entry_points as entry_points
from gpunetio.backend import Candidate, Tier
from gpunetio.cli._main import main

pytestmark = pytest.mark.usefixtures("no_config")

INSTALL = ("gpunetio-libfabric", "apt install libfabric-dev", "pip install ./backends/libfabric")


@pytest.fixture(params=["absent", "installed"])
def assert_remedy(request, monkeypatch, stub):
    if request.param == "installed":
        stub("libfabric", Candidate("tcp", Tier.PROXY).unavailable("no interface is named"))
    installed = entry_points.installed

    def as_stubbed(group):
        """Whether or not this machine has the real one."""
        kept = {
            name: [one for one in claims if "gpunetio_libfabric" not in one.value]
            for name, claims in installed(group).items()
        }
        return {name: claims for name, claims in kept.items() if claims}

    monkeypatch.setattr(entry_points, "installed", as_stubbed)

    def check(text):
        assert 'rdma.backend = "libfabric"' in text
        assert [words in text for words in INSTALL] == [request.param == "absent"] * len(INSTALL)

    return check


def network_findings(capsys):
    main(["doctor", "--json"])
    return [one for one in json.loads(capsys.readouterr().out)["findings"] if one["check"] == "network"]


def test_requiring_a_network(assert_remedy):
    with pytest.raises(gpunetio.Unavailable) as caught:
        gpunetio.open("rdma", require=["network"], executor="cpu")
    assert_remedy(str(caught.value).splitlines()[-1])


def test_doctor(assert_remedy, capsys):
    (finding,) = network_findings(capsys)
    assert finding["level"] == "ok"
    assert_remedy(finding["remedy"])


def test_doctor_gives_none_beside_a_network(stub, capsys):
    stub("card", Candidate("card", Tier.DIRECT, capabilities=frozenset({"network"})))
    assert not network_findings(capsys)


@pytest.mark.parametrize("backend", ["verbs_open", "dma"])
def test_connecting_to_another_host(assert_remedy, backend):
    with gpunetio.open("rdma", backend=backend, executor="cpu") as dev:
        queue, address = dev.queue(), json.loads(dev.queue().address)
        if backend == "dma":
            address["queue"]["owner"]["host"] = "0" * 16
        else:
            address["queue"]["nic"] = "0" * 16
        with pytest.raises(gpunetio.Error, match="another host") as caught:
            queue.connect(json.dumps(address).encode())
    assert_remedy(str(caught.value))
