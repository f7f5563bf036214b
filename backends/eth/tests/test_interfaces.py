"""What Linux says of an interface, and memberships that last as long as a socket."""

import contextlib
import ipaddress
import socket
import subprocess

import pytest

import gpunetio
from gpunetio.backend import eth
from gpunetio_eth import interfaces
from gpunetio_eth.private_network import ip
from gpunetio_eth.sources import Interface


def named(name):
    return Interface(name, socket.if_nametoindex(name))


def shown(*words):
    return subprocess.run(["ip", "-details", *words, "dev", "near"], capture_output=True, text=True, check=True).stdout


def test_the_facts_are_those_of_the_callers_namespace(make_network):
    make_network(mtu=1400, queues=3)
    ip("link set near address 02:00:00:00:00:07")
    near = interfaces.facts(named("near"))
    assert (near.mtu, near.mac.hex(), near.receive_queues, near.driver) == (1400, "020000000007", 3, "veth")
    assert near.up
    assert near.ethernet
    assert interfaces.facts(named("lo")).receive_queues == 1
    ip("link set near down")
    assert not interfaces.facts(named("near")).up
    with pytest.raises(gpunetio.Unavailable, match="does not describe gone"):
        interfaces.facts(Interface("gone", 99))


@pytest.mark.parametrize("group", ["239.1.2.3", "ff05::7"])
def test_a_group_and_a_mac_are_accepted_until_their_sockets_close(network, group):
    with contextlib.ExitStack() as undo:
        wanted = eth.Filter(group=ipaddress.ip_address(group), mac=bytes.fromhex("011b19000000"))
        interfaces.subscribe(named("near"), wanted, undo)
        assert "01:1b:19:00:00:00" in shown("maddress", "show")
        assert group in shown("maddress", "show")
    assert group not in shown("maddress", "show")


def test_promiscuity_ends_with_its_socket(network):
    with interfaces.go_promiscuous(named("near")):
        assert "promiscuity 1" in shown("link", "show")
    assert "promiscuity 0" in shown("link", "show")
