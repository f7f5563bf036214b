"""The udp driver's senders, over loopback."""

import os
import time

import pytest

import gpunetio

from .udp_support import bound, frame, free_port, open_udp, payloads, send, url

V4, V6 = "127.0.0.1", "::1"
PLAIN = frame(b"payload")
OVER_IPV6 = frame(b"payload", ("2001:db8::1", 7), ("2001:db8::2", 9))


def changed(original, offset, data):
    return original[:offset] + data + original[offset + len(data) :]


@pytest.mark.parametrize(("host", "target"), [(V4, V4), (V6, V6), ("", V4), ("::", V6)])
def test_only_the_payload_goes_to_the_url(host, target):
    tagged, padded = PLAIN[:12] + bytes.fromhex("88a80001 81000002") + PLAIN[12:], PLAIN.ljust(60, b"\xff")
    jumbo = os.urandom(8972)
    with bound(target) as peer, open_udp(url(host, peer.getsockname()[1])) as dev:
        tx = dev.sender()
        send(tx, [PLAIN, OVER_IPV6, tagged, padded, frame(b""), frame(jumbo)])
        assert [peer.recv(10000) for _ in range(6)] == [b"payload"] * 4 + [b"", jumbo]
        assert tx.stats().sent == 6


def test_a_url_without_a_port_leaves_it_to_each_frame():
    with bound(V4) as first, bound(V4) as second, open_udp(url(V4)) as dev:
        tx = dev.sender()
        send(tx, [frame(b"%d" % n, destination=each.getsockname()) for n, each in enumerate((first, second))])
        assert (first.recv(9), second.recv(9)) == (b"0", b"1")
        with pytest.raises(gpunetio.QueueError, match="neither the URL nor a frame has a destination port"):
            send(tx, [frame(b"", destination=(V4, 0))])


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (changed(PLAIN, 12, b"\x08\x06"), "no UDP"),
        (changed(PLAIN, 23, b"\x06"), "no UDP"),
        (PLAIN[:14], "no UDP"),
        (changed(PLAIN, 20, b"\x20\x00"), "fragment"),
        (changed(PLAIN, 20, b"\x00\x01"), "fragment"),
        (PLAIN[:-1], "cut short"),
        (OVER_IPV6[:58], "cut short"),
        (changed(PLAIN, 38, b"\x00\x07"), "lengths disagree"),
        (changed(PLAIN, 38, b"\x00\x10"), "lengths disagree"),
    ],
    ids=range(9),
)
def test_a_frame_that_is_no_whole_datagram_fails_the_sender(bad, words):
    with bound(V4) as peer, open_udp(url(*peer.getsockname())) as dev:
        tx = dev.sender(64)
        with pytest.raises(gpunetio.QueueError, match=words):
            send(tx, [frame(b"before"), bad, frame(b"never")])
        assert tx.stats().sent == 1
        tx.reset()
        send(tx, [frame(b"after")])
        assert (peer.recv(9), peer.recv(9)) == (b"before", b"after")


def test_a_port_that_nobody_listens_on_is_no_failure():
    with open_udp(url(V4, free_port())) as dev:
        tx = dev.sender(64)
        send(tx, [PLAIN] * 200)
        assert tx.stats().sent == 200


@pytest.mark.parametrize(
    ("host", "asked", "client"),
    [(V4, V4, V4), (V6, V6, V6), ("0.0.0.0", "127.0.0.9", V4), ("", "127.0.0.9", V4), ("", V6, V6)],
)
def test_a_reply_comes_from_the_address_that_was_asked(host, asked, client):
    port = free_port()
    with open_udp(url(host, port)) as dev, bound(client) as peer:
        rx, tx = dev.receiver(), dev.sender()
        replies = [frame(b"%d" % n, (asked, port), peer.getsockname()) for n in range(2)]
        undeliverable = frame(b"", (asked, port), (client, 0))
        send(tx, [replies[0], frame(b"to the URL"), undeliverable, replies[1]])
        for expected in b"0", b"1":
            payload, source = peer.recvfrom(9)
            assert (payload, source[:2]) == (expected, (asked, port))
        assert payloads(rx, 1) == [b"to the URL"]


@pytest.mark.parametrize("host", ["0.0.0.0", ""])
def test_a_reply_from_an_address_of_no_host_gets_one(host):
    port = free_port()
    with open_udp(url(host, port)) as dev, bound(V4) as peer, dev.receiver():
        send(dev.sender(), [frame(b"here", ("255.255.255.255", port), peer.getsockname())])
        assert peer.recvfrom(9) == (b"here", (V4, port))


def test_a_sender_outlives_the_receiver_that_it_replied_through():
    port = free_port()
    with bound(V4) as at_url, bound(V4) as peer, open_udp(url(*at_url.getsockname())) as dev:
        tx, reply = dev.sender(), frame(b"reply", (V4, port), peer.getsockname())
        with dev.receiver(udp_port=port):
            send(tx, [reply])
        with bound(V4, port):  # it may well get the closed socket's descriptor
            send(tx, [reply])
        assert peer.recvfrom(9) == (b"reply", (V4, port))
        assert at_url.recv(9) == b"reply"


def test_a_timed_frame_is_never_early_and_one_whose_time_has_passed_is_late():
    with bound(V4) as peer, open_udp(url(*peer.getsockname())) as dev:
        tx = dev.sender()
        send(tx, [PLAIN] * 3, at=dev.now() - 10**6)
        send(tx, [PLAIN])
        assert (tx.stats().sent, tx.stats().late) == (4, 3)
        due = dev.now() + 10**8
        send(tx, [PLAIN], at=due)
        assert time.time_ns() >= due
        assert [peer.recv(9) for _ in range(5)] == [b"payload"] * 5
