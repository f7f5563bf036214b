"""What `dev.receiver` makes of its keywords."""

import ipaddress
import random

import numpy
import pytest

from gpunetio import UsageError
from gpunetio.eth._filters import make


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ({"udp_port": [7502]}, "udp_port=7502"),
        ({"udp_port": numpy.array([9, 7, 8, 20]), "vlan": numpy.int8(3)}, "udp_port=7-9,20, vlan=3"),
        ({"udp_port": range(0, 100, 10)}, "udp_port=0,10,20,30,40,50,60,70 and 2 more"),
        ({"ethertype": {0x88F7, range(0x800, 0x802)}}, "ethertype=0x0800-0x0801,0x88f7"),
        ({"group": [" [FF02::1%eth0] ", "239.1.2.0/31"]}, "group=239.1.2.0,239.1.2.1,ff02::1"),
        ({"source": (ipaddress.ip_network("10.0.0.0/8"), "FD00::1")}, "source=10.0.0.0/8,fd00::1"),
        (
            {"mac": "02-00-00-00-00-0A", "source_mac": [b"\2\0\0\0\0\1"]},
            "mac=02:00:00:00:00:0a, source_mac=02:00:00:00:00:01",
        ),
    ],
)
def test_values_are_taken_in_any_usual_form(given, shown):
    assert str(make(**given)) == shown


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"udp_port": []}, "is empty"),
        ({"udp_port": range(10**12)}, "must be 0 to 65535"),
        ({"udp_port": range(0, 5000, 2)}, "at most 1,024"),
        ({"group": "ff05::/16"}, "at most 1,024"),
        ({"group": "10.0.0.0/30"}, "no multicast group"),
        ({"source": "239.1.2.3"}, "as group="),
        ({"source": "radio"}, "must be an address"),
        ({"source": "10.0.0.1", "group": "ff05::1"}, "versions of IP differ"),
        ({"mac": "02:00"}, "six bytes"),
        ({"ethertype": range(0x8000, 0x8200)}, "0x8100 never matches"),
    ],
)
def test_what_could_match_nothing_or_is_too_large_is_refused(given, words):
    with pytest.raises(UsageError, match=words):
        make(**given)


@pytest.mark.parametrize("seed", range(30))
def test_prefixes_cover_each_value_once_and_overlaps_agrees_with_sets(seed):
    chance = random.Random(seed)
    sets = [{at + n for at in chance.sample(range(300), 3) for n in range(chance.randint(1, 40))} for _ in "ab"]
    first, second = (make(udp_port=one) for one in sets)
    prefixes = list(first.prefixes("udp_port"))
    assert [key + low for key, free in prefixes for low in range(1 << free)] == sorted(sets[0])
    assert not any(key % (1 << free) for key, free in prefixes)
    assert first.overlaps(second) == bool(sets[0] & sets[1])


def test_networks_overlap_where_one_holds_the_other():
    wide = make(source="10.0.0.0/8")
    assert [wide.overlaps(make(source=one)) for one in ("10.1.2.3", "11.0.0.0/8", "::/0")] == [True, False, False]
