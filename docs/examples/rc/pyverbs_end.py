"""The peer of gpunetio_end.py, in plain pyverbs: all that it knows of gpunetio is three JSON documents.

python3 pyverbs_end.py DEVICE GID_INDEX HOST PORT
"""

import hashlib
import ipaddress
import json
import secrets
import socket
import sys
import time

from pyverbs import enums as e
from pyverbs.addr import GID, AHAttr, GlobalRoute
from pyverbs.cq import CQ
from pyverbs.device import Context
from pyverbs.mr import MR
from pyverbs.pd import PD
from pyverbs.qp import QP, QPAttr, QPCap, QPInitAttr
from pyverbs.wr import SGE, RecvWR, SendWR

PART = 20_000
PORT = 1
PATIENCE = 120  # seconds
REMOTE = e.IBV_ACCESS_REMOTE_WRITE | e.IBV_ACCESS_REMOTE_READ | e.IBV_ACCESS_REMOTE_ATOMIC
DEVICE = f"{secrets.randbits(64) | 1:016x}"  # the same in all three documents


def data_of(name):
    return hashlib.shake_128(name.encode()).digest(PART)


def document(kind, **fields):
    return {"gpunetio": kind, "version": 1, "device": DEVICE, **fields}


def descriptor(kind, region):
    return document(kind, nbytes=region.length, routes={"rc": {"address": region.buf, "key": region.rkey}})


def queue_fields(context, qp, gid_index):
    port = context.query_port(PORT)
    links = {e.IBV_GID_TYPE_IB: "infiniband", e.IBV_GID_TYPE_ROCE_V1: "roce_v1", e.IBV_GID_TYPE_ROCE_V2: "roce_v2"}
    return {
        "number": qp.qp_num,
        "psn": secrets.randbits(24),
        "lid": port.lid,
        "gid": context.query_gid(PORT, gid_index).gid,
        "link": links[context.query_gid_ex(PORT, gid_index).gid_type],
        "mtu": 128 << port.active_mtu,
        "pkey": context.query_pkey(PORT, 0),
        "read_depth": min(16, context.query_device().max_qp_rd_atom),
        "routed": True,  # connect() always asks for a global header
    }


def connect(qp, gid_index, ours, theirs):
    gid = ipaddress.IPv6Address(theirs["gid"]).packed.hex(":", 2)
    route = GlobalRoute(dgid=GID(gid), sgid_index=gid_index, hop_limit=64)
    attributes = QPAttr(port_num=PORT)
    attributes.ah_attr = AHAttr(port_num=PORT, dlid=theirs["lid"], is_global=1, gr=route)
    attributes.qp_access_flags = REMOTE
    attributes.dest_qp_num = theirs["number"]
    attributes.rq_psn, attributes.sq_psn = theirs["psn"], ours["psn"]
    attributes.path_mtu = min(ours["mtu"], theirs["mtu"]).bit_length() - 8  # 256 bytes is 1
    attributes.max_dest_rd_atomic = ours["read_depth"]
    attributes.max_rd_atomic = min(ours["read_depth"], theirs["read_depth"])
    attributes.timeout, attributes.retry_cnt, attributes.rnr_retry, attributes.min_rnr_timer = 17, 6, 7, 12
    qp.to_rts(attributes)


def wait_until(holds, what):
    deadline = time.monotonic() + PATIENCE
    while not holds():
        if time.monotonic() > deadline:
            sys.exit(f"No {what} came in {PATIENCE} s.")
        time.sleep(0.001)


def exchange(qp, cq, mine, arrived, old, theirs, done):
    """`mine` has four parts: our own data, then the other end's as written, as read and as sent."""

    def part(index):
        return [SGE(mine.buf + index * PART, PART, mine.lkey)]

    def request(opcode, local):
        return SendWR(opcode=opcode, num_sge=1, sg=local, send_flags=e.IBV_SEND_SIGNALED)

    def completed():
        for completion in cq.poll()[1]:
            if completion.status != e.IBV_WC_SUCCESS:
                sys.exit(f"A request failed:\n{completion}")
            return True
        return False

    qp.post_recv(RecvWR(num_sge=1, sg=part(3)))
    write, read = request(e.IBV_WR_RDMA_WRITE, part(0)), request(e.IBV_WR_RDMA_READ, part(2))
    write.set_wr_rdma(theirs["key"], theirs["address"] + PART)
    read.set_wr_rdma(theirs["key"], theirs["address"])
    signal = request(e.IBV_WR_ATOMIC_FETCH_AND_ADD, [SGE(old.buf, 8, old.lkey)])
    signal.set_wr_atomic(done["key"], done["address"], 1)  # signal i is at address + 8 * i
    for each in (write, signal, read, request(e.IBV_WR_SEND, part(0))):
        qp.post_send(each)
    for _ in range(5):  # those four, and the receive
        wait_until(completed, "completion")
    wait_until(lambda: int.from_bytes(arrived.read(8, 0), sys.byteorder) == 1, "signal")


def main(device, gid_index, host, port):
    context, gid_index = Context(name=device), int(gid_index)
    pd, cq = PD(context), CQ(context, 8)
    qp = QP(pd, QPInitAttr(qp_type=e.IBV_QPT_RC, scq=cq, rcq=cq, cap=QPCap(max_send_wr=4, max_recv_wr=1)))
    mine, arrived, old = (MR(pd, nbytes, e.IBV_ACCESS_LOCAL_WRITE | REMOTE) for nbytes in (4 * PART, 8, 8))
    mine.write(data_of("pyverbs") + bytes(3 * PART), 4 * PART)
    arrived.write(bytes(8), 8)

    with socket.create_server((host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as server:
        print(f"listening on port {server.getsockname()[1]}", flush=True)
        peer = server.accept()[0]
    peer.settimeout(PATIENCE)
    lines = peer.makefile("rb")

    def swap(line):
        peer.sendall(line.encode() + b"\n")
        return lines.readline(16384)

    def swap_documents(ours):
        return json.loads(swap(json.dumps(ours)))

    ours = queue_fields(context, qp, gid_index)
    address = swap_documents(document("address", protocol="rc", queue=ours))
    if address["protocol"] != "rc":
        sys.exit(f"The peer speaks {address['protocol']!r}, not 'rc'. Run `gpunetio info` there.")
    connect(qp, gid_index, ours, address["queue"])
    theirs = swap_documents(descriptor("buffer", mine))["routes"]["rc"]
    done = swap_documents(descriptor("signals", arrived))["routes"]["rc"]
    swap("connected")
    exchange(qp, cq, mine, arrived, old, theirs, done)
    if mine.read(3 * PART, PART) != 3 * data_of("gpunetio"):
        sys.exit("The data from gpunetio is wrong.")
    swap("finished")
    print(f"{PART} bytes each written, read and sent from gpunetio, at GID {address['queue']['gid']}")


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
