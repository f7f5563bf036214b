"""Each setting of a fabric is automatic, reported and configurable, as the card's double sees it."""

import functools
import json

import pytest

import gpunetio

from .cards import gpu, transfer
from .double import EMPTY, UNREADABLE, Port, roce
from .machines import BESIDE_THE_GPU, FAR_HOST_BRIDGE, OTHER_ROOT_PORT

MTU_CODES = {256: 1, 512: 2, 1024: 3, 2048: 4, 4096: 5}
DRIVERS = pytest.mark.parametrize("driver", ["mlx5", "proxy"])


def ethernet(*gids):
    return Port("ethernet", gids=gids)


def in_a_container(index, address):
    """Other containers' entries are empty or unreadable."""
    return ethernet(*([EMPTY, UNREADABLE] * index)[:index], (address, "v2"), UNREADABLE, EMPTY)


def exchange(dev, nic, **config):
    """Whether a put from `dev` arrives intact at a second device."""
    with gpunetio.open("rdma", executor="cpu", nic=nic, backends={"verbs_open": config}) as other:
        return transfer(dev, other)


def to(nic, **config):
    return functools.partial(exchange, nic=nic, **config)


@DRIVERS
def test_infiniband_needs_no_settings(lab, driver):
    lab.machine({"mlx5_0": [Port(lid=0x2A)]})
    opened = lab.open(transfer, driver=driver)
    assert (opened.result, opened.nic, opened.warnings) == (True, "mlx5_0:1", "")
    reported = {"link": "infiniband", "mtu": "4096", "pkey": "0xffff", "service_level": "0", "traffic_class": "0"}
    assert opened.details.items() >= reported.items()
    assert lab.attributes().items() >= {"dlid": 0x2A, "is_global": 0, "path_mtu": 5, "sl": 0, "timeout": 20}.items()


@DRIVERS
def test_every_setting_reaches_the_card_and_is_reported(lab, driver):
    lab.machine({"mlx5_0": [Port(), roce("10.0.0.1", "2001:db8::1", mtu=4096, pkeys=(0xFFFF, 0x8002))]})
    config = {"gid_index": 5, "mtu": 512, "pkey": "0x8002", "service_level": 3, "traffic_class": 104}
    opened = lab.open(transfer, nic="mlx5_0:2", driver=driver, ack_timeout=12, **config)
    assert opened.result
    assert opened.details.items() >= {name: str(value) for name, value in config.items()}.items()
    seen = {"port": 2, "gid_index": 5, "dgid": "2001:db8::1", "path_mtu": 2, "pkey_index": 1, "sl": 3, "timeout": 12}
    assert lab.attributes().items() >= (seen | {"traffic_class": 104}).items()


def test_on_infiniband_a_traffic_class_brings_the_header_that_carries_it(lab):
    assert lab.open(transfer, traffic_class=8).result
    assert lab.attributes().items() >= {"is_global": 1, "traffic_class": 8}.items()


@pytest.mark.parametrize(("near", "far"), [(1024, 4096), (4096, 1024), (256, 2048)])
def test_both_ends_use_the_smaller_mtu(lab, near, far):
    lab.machine({"mlx5_0": [Port(mtu=near)], "mlx5_1": [Port(mtu=far)]})
    assert lab.open(to("mlx5_1", driver="proxy"), nic="mlx5_0", driver="mlx5").result
    taken = [line["path_mtu"] for line in lab.double.log("modify_qp") if "path_mtu" in line]
    assert taken == 2 * [MTU_CODES[min(near, far)]]


@pytest.mark.parametrize(
    ("port", "index", "address", "link"),
    [
        (in_a_container(7, "10.0.0.7"), 7, "10.0.0.7", "roce_v2"),
        (in_a_container(11, "10.0.0.11"), 11, "10.0.0.11", "roce_v2"),
        (roce("2001:db8::3"), 3, "2001:db8::3", "roce_v2"),
        (roce("2001:db8::3", "10.0.0.5"), 5, "10.0.0.5", "roce_v2"),
        (roce("169.254.0.3", "fd00::5"), 5, "fd00::5", "roce_v2"),
        (roce(), 1, "fe80::1", "roce_v2"),
        (ethernet(("fe80::1", "v1"), ("10.0.0.1", "v1")), 1, "10.0.0.1", "roce_v1"),
    ],
    ids=["only 7", "only 11", "IPv6 only", "IPv4 first", "routable first", "link-local only", "v1 only"],
)
def test_the_best_readable_gid_is_chosen(lab, port, index, address, link):
    lab.machine({"mlx5_0": [port]})
    opened = lab.open(transfer)
    assert opened.result
    assert opened.details.items() >= {"gid_index": str(index), "gid": address, "link": link}.items()
    assert lab.attributes().items() >= {"gid_index": index, "is_global": 1}.items()
    assert lab.attributes()["hop_limit"] > 1  # or the first router would drop every packet


def test_ends_with_different_gid_indices_connect(lab):
    lab.machine({"mlx5_0": [in_a_container(7, "10.0.0.7")], "mlx5_1": [in_a_container(11, "10.0.0.11")]})
    assert lab.open(to("mlx5_1"), nic="mlx5_0").result
    routes = {(line["gid_index"], line["dgid"]) for line in lab.double.log("modify_qp") if "dgid" in line}
    assert routes == {(7, "::ffff:10.0.0.11"), (11, "::ffff:10.0.0.7")}


@pytest.mark.parametrize("first", [0, 0x8000, 0x7FFF], ids=["empty", "invalid", "limited member"])
def test_a_partition_key_at_index_one_is_found(lab, first):
    lab.machine({"mlx5_0": [Port(pkeys=(first, 0x8005))]})
    opened = lab.open(transfer)
    assert (opened.result, opened.details["pkey"], lab.attributes()["pkey_index"]) == (True, "0x8005", 1)


@pytest.mark.parametrize(
    ("port", "config", "message"),
    [
        (Port(pkeys=(0xFFFF, 0x8005)), {"pkey": 6}, "not in the partition 0x0006; its keys are: 0xffff, 0x8005"),
        (Port(pkeys=(0, 0)), {}, "in no partition"),
        (Port(mtu=1024), {"mtu": 4096}, "MTU of 4096, and the port's is 1024"),
        (in_a_container(7, "10.0.0.7"), {"gid_index": 3}, r"GID index 3, .* 10\.0\.0\.7 \(index 7"),
        (ethernet(EMPTY, UNREADABLE), {}, "no readable GID. Give its network interface an address"),
    ],
    ids=["wrong pkey", "no pkey", "large MTU", "wrong GID", "no GID"],
)
def test_a_setting_that_the_port_cannot_follow_is_refused(lab, port, config, message):
    lab.machine({"mlx5_0": [port]})
    with pytest.raises(gpunetio.Unavailable, match=message):
        lab.open(driver="mlx5", **config)


@pytest.mark.parametrize(
    ("key", "value"),
    [("mtu", 1500), ("gid_index", -1), ("pkey", "0xzz"), ("service_level", 16), ("traffic_class", 256)],
)
def test_a_setting_out_of_range_is_a_config_error(key, value):
    with pytest.raises(gpunetio.ConfigError, match=key):
        gpunetio.open("rdma", backends={"verbs_open": {key: value}})


@pytest.mark.parametrize(
    ("near", "far", "message"),
    [
        (Port(), roce("10.0.0.2"), "peer is on roce_v2, and mlx5_0:1 on infiniband"),
        (roce("10.0.0.1"), ethernet(("10.0.0.2", "v1")), "peer is on roce_v1, and mlx5_0:1 on roce_v2"),
        (roce("10.0.0.1"), roce("2001:db8::2"), r"peer's GID is IPv6, and this end's is 10\.0\.0\.1"),
        (Port(pkeys=(0x8001,)), Port(pkeys=(0x8002,)), "key is 0x8002, and this end's 0x8001"),
        (Port(pkeys=(0x0001,)), Port(pkeys=(0x0001,)), "one end or both are full members"),
    ],
    ids=["link", "RoCE version", "IP version", "partition", "two limited members"],
)
def test_a_peer_that_could_only_stay_silent_is_refused_at_connect(lab, near, far, message):
    lab.machine({"mlx5_0": [near], "mlx5_1": [far]})
    with pytest.raises(gpunetio.WireError, match=message):
        lab.open(to("mlx5_1"), nic="mlx5_0")


def connect_to_soft(dev):
    with gpunetio.open("rdma", executor="cpu", backends={"verbs_open": {"driver": "soft"}}) as soft:
        ours, theirs = dev.queue(), soft.queue()
        shared, lent = dev.alloc(8), soft.alloc(8)
        calls = [(ours.connect, theirs.address), (theirs.connect, ours.address)]
        messages = []
        for call, document in [*calls, (dev.attach, lent.descriptor), (soft.attach, shared.descriptor)]:
            with pytest.raises(gpunetio.WireError) as raised:
                call(document)
            messages.append(str(raised.value))
        return messages


def test_a_peer_on_another_wire_protocol_is_refused_with_both_names(lab):
    for message in lab.open(connect_to_soft).result:
        assert "'rc'" in message
        assert "'soft'" in message


def connect_to_edited(dev, **changes):
    address = json.loads(dev.queue().address)
    address["queue"] |= changes
    dev.queue().connect(json.dumps(address).encode())


@pytest.mark.parametrize(("field", "value"), [("mtu", 1500), ("number", 1 << 24), ("gid", "x"), ("link", "iwarp")])
def test_an_address_with_an_impossible_field_is_refused(lab, field, value):
    with pytest.raises(gpunetio.WireError, match=field):
        lab.open(functools.partial(connect_to_edited, **{field: value}))


SLOTS = {"mlx5_0": (FAR_HOST_BRIDGE, 1), "mlx5_1": (OTHER_ROOT_PORT, 0), "mlx5_2": (BESIDE_THE_GPU, 0)}


@pytest.mark.parametrize(
    ("down", "nic", "path"),
    [((), "mlx5_2:1", "through one PCIe switch"), (("mlx5_2",), "mlx5_1:1", "through one host bridge")],
)
def test_the_nearest_active_port_is_chosen(lab, down, nic, path):
    lab.machine({name: [Port(state="down" if name in down else "active")] for name in SLOTS}, slots=SLOTS, having=[gpu])
    opened = lab.open()
    assert (opened.nic, opened.details["path"]) == (nic, path)
    assert "slow" not in opened.warnings
    assert ("mlx5_2:1: The port is down" in opened.warnings) == bool(down)


def test_a_named_port_across_sockets_is_used_with_a_warning(lab):
    lab.machine({name: [Port()] for name in SLOTS}, slots=SLOTS, having=[gpu])
    opened = lab.open(nic="mlx5_0")
    assert (opened.nic, opened.details["path"]) == ("mlx5_0:1", "across sockets")
    assert "mlx5_0:1 is slow: across sockets" in opened.warnings
