"""What the SDK is told about a link, and what then reaches the card."""

import functools

import pytest
from backends.verbs_open.tests.cards import transfer
from backends.verbs_open.tests.double import Port, roce

import gpunetio

IPV4, IPV6, IB_GRH, IB_NO_GRH = range(4)
READ_DEPTHS = ["doca_verbs_qp_attr_set_max_rd_atomic", "doca_verbs_qp_attr_set_max_dest_rd_atomic"]


def to_verbs_open(dev, nic=None, **config):
    """Whether puts arrive intact in both directions."""
    with gpunetio.open("rdma", executor="cpu", backend="verbs_open", nic=nic, backends={"verbs_open": config}) as other:
        return transfer(dev, other) and transfer(other, dev)


def paths(lab):
    return [line for line in lab.sdk.log("doca_verbs_qp_modify") if "addr_type" in line]


def masks(lab):
    return {(line["next_state"], line["mask"]) for line in lab.sdk.log("doca_verbs_qp_modify")}


def test_infiniband_needs_no_settings(lab):
    lab.machine({"mlx5_0": [Port(lid=0x2A)]})
    opened = lab.open(transfer)
    assert (opened.result, opened.nic, opened.warnings) == (True, "mlx5_0:1", "")
    assert {(path["addr_type"], path["dlid"]) for path in paths(lab)} == {(IB_NO_GRH, 0x2A)}
    assert masks(lab) == {(1, 0x8037), (2, 0x245A8), (3, 0x13A20)}
    seen = {"is_global": 0, "access": 14, "timeout": 20, "max_rd_atomic": 16, "max_dest_rd_atomic": 16}
    assert lab.attributes().items() >= seen.items()


def test_on_infiniband_a_traffic_class_brings_the_header_that_carries_it(lab):
    assert lab.open(transfer, traffic_class=8).result
    assert {path["addr_type"] for path in paths(lab)} == {IB_GRH}
    assert lab.attributes().items() >= {"is_global": 1, "traffic_class": 8, "dlid": 1}.items()


@pytest.mark.parametrize(
    ("index", "kind", "gid"),
    [(2, IPV4, "::ffff:10.0.0.2"), (3, IPV4, "::ffff:10.0.0.2"), (4, IPV6, "fd00::2"), (5, IPV6, "fd00::2")],
    ids=["v1 IPv4", "v2 IPv4", "v1 IPv6", "v2 IPv6"],
)
def test_roce_takes_the_address_type_of_its_gid(lab, index, kind, gid):
    """NVIDIA's open code looks up the peer's MAC only for the two IP types, whatever the version of RoCE."""
    lab.machine({"mlx5_0": [roce("10.0.0.1", "fd00::1")], "mlx5_1": [roce("10.0.0.2", "fd00::2")]})
    work = functools.partial(to_verbs_open, nic="mlx5_1", gid_index=index)
    assert lab.open(work, nic="mlx5_0", gid_index=index).result
    assert {(path["addr_type"], path["sgid_index"]) for path in paths(lab)} == {(kind, index)}
    routes = [line for line in lab.double.log("modify_qp") if "dgid" in line and line["device"] == "mlx5_0"]
    assert {(route["dgid"], route["hop_limit"] > 1) for route in routes} == {(gid, True)}


def connect_many(dev):
    for queue in [dev.queue(16) for _ in range(20)]:
        queue.connect(queue.address)


@pytest.mark.parametrize(("index", "count"), [(3, 20), (2, 0)], ids=["v2", "v1"])
def test_on_roce_v2_each_qp_has_a_source_port_of_its_own(lab, index, count):
    lab.machine({"mlx5_0": [roce("10.0.0.1")]})
    lab.open(connect_many, gid_index=index)
    assert len(lab.sdk.log("doca_verbs_ah_attr_set_udp_sport")) == count
    assert len({line["udp_sport"] for line in lab.double.log("modify_qp") if "udp_sport" in line}) == count


@pytest.mark.parametrize(
    ("near", "far", "code"), [(256, 4096, 0), (4096, 512, 1), (1024, 2048, 2), (2048, 2048, 3), (4096, 4096, 4)]
)
def test_the_smaller_mtu_is_given_in_the_sdk_s_own_code(lab, near, far, code):
    lab.machine({"mlx5_0": [Port(mtu=near)], "mlx5_1": [Port(mtu=far)]})
    assert lab.open(functools.partial(to_verbs_open, nic="mlx5_1"), nic="mlx5_0").result
    assert {path["path_mtu"] for path in paths(lab)} == {code}


def test_every_setting_reaches_the_card(lab):
    lab.machine({"mlx5_0": [Port(), roce("10.0.0.1", "2001:db8::1", mtu=4096, pkeys=(0xFFFF, 0x8002))]})
    config = {"gid_index": 5, "mtu": 512, "pkey": "0x8002", "service_level": 3, "traffic_class": 106}
    opened = lab.open(transfer, nic="mlx5_0:2", ack_timeout=12, **config)
    assert opened.result
    assert opened.details.items() >= {name: str(value) for name, value in config.items()}.items()
    seen = {"port": 2, "gid_index": 5, "dgid": "2001:db8::1", "path_mtu": 2, "pkey_index": 1, "sl": 3, "timeout": 12}
    assert lab.attributes().items() >= (seen | {"traffic_class": 104}).items()  # the NIC sets the two ECN bits


@pytest.mark.parametrize("driver", ["mlx5", "proxy"])
def test_a_queue_connects_to_either_driver_of_verbs_open(lab, driver):
    assert lab.open(functools.partial(to_verbs_open, driver=driver)).result


def test_an_sdk_with_no_read_depths_gets_no_bits_for_them_and_its_peer_reads_one_at_a_time(new_lab):
    lab = new_lab(version="3.1.0105", without=READ_DEPTHS)
    assert lab.open(to_verbs_open).result
    assert masks(lab) == {(1, 0x8037), (2, 0x045A8), (3, 0x03A20)}
    assert {line["max_rd_atomic"] for line in lab.double.log("modify_qp") if "sq_psn" in line} == {1}
    assert lab.faults() == []
