"""What both ends of a connection settle on: ECE, source ports and patience."""

import json
import os

import pytest

import gpunetio

from .cards import transfer
from .double import Port, roce

DRIVERS = pytest.mark.parametrize("driver", ["mlx5", "proxy"])
OPTIONS = 0x10000003
RELEASED_FIELDS = "number", "psn", "lid", "gid", "link", "mtu", "pkey", "read_depth"


def routed(lab):
    return [line for line in lab.double.log("modify_qp") if "path_mtu" in line]


def connect_two(dev):
    """The second QP has the options of FAR_ECE. With "unsaid", its address has only the fields of the first release."""
    near, theirs = dev.queue(16), os.environ["FAR_ECE"]
    if theirs != "unsaid":
        os.environ["DOUBLE_ECE"] = theirs
    far = dev.queue(16)
    address = json.loads(far.address)
    if theirs == "unsaid":
        address["queue"] = {name: address["queue"][name] for name in RELEASED_FIELDS}
    near.connect(json.dumps(address).encode())
    if theirs != "unsaid":
        far.connect(near.address)


def connect_with(driver):
    with gpunetio.open("rdma", executor="cpu", backends={"verbs_open": {"driver": driver}}) as dev:
        connect_two(dev)


@DRIVERS
@pytest.mark.parametrize(
    ("port", "theirs", "used"),
    [
        (roce("10.0.0.1"), OPTIONS, [OPTIONS, OPTIONS]),
        (roce("10.0.0.1"), OPTIONS - 1, [0, 0]),
        (roce("10.0.0.1"), "unsaid", [0]),
        (Port(), OPTIONS, [0, 0]),
    ],
    ids=["the same", "different", "no offer", "infiniband"],
)
def test_ece_is_used_on_roce_where_both_ends_offer_the_same(lab, driver, port, theirs, used):
    lab.machine({"mlx5_0": [port]}, ece=OPTIONS)
    lab.call(connect_with, driver, FAR_ECE=str(theirs))
    assert [line.get("ece", 0) for line in routed(lab)] == used


def connect_many(dev):
    queues = [dev.queue(16) for _ in range(12)]
    for queue, peer in zip(queues, reversed(queues), strict=True):
        queue.connect(peer.address)


@DRIVERS
def test_each_qp_has_a_source_port_of_its_own(lab, driver):
    lab.machine({"mlx5_0": [roce("10.0.0.1")]})
    lab.open(connect_many, driver=driver)
    ports = {line["udp_sport"] for line in routed(lab)}
    assert (len(ports), min(ports) >= 0xC000) == (12, True)


@pytest.mark.parametrize(("is_software", "retries"), [(False, 7), (True, 6)])
def test_a_silent_peer_is_tried_as_often_as_can_still_end(lab, is_software, retries):
    if is_software:
        lab.sysfs.write("class/infiniband/mlx5_0/parent", "eth0")
    assert lab.open(transfer, driver="proxy").result
    assert lab.attributes().items() >= {"timeout": 20, "retry_cnt": retries}.items()


def put_to_a_closed_peer():
    with gpunetio.open("rdma", executor="cpu", timeout=0.2) as dev:
        near, far, buffer = dev.queue(16), dev.queue(16), dev.alloc(16)
        near.connect(far.address)
        far.close()
        with pytest.raises(gpunetio.QueueError, match=r"(?s)deadline of 0.2 s.*may have exited.*34.4 s.*ack_timeout"):
            near.put(dev.attach(buffer.descriptor), buffer).wait()


def test_a_deadline_that_ends_before_the_retries_says_that_the_peer_may_be_gone(lab):
    lab.call(put_to_a_closed_peer)
