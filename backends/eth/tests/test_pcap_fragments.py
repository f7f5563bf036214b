"""Fragmented datagrams in captures."""

import itertools
import random

import pytest

import gpunetio

from .pcap_support import EPOCH, SECOND, Record, fragments, pcap, saved, take

each_version = pytest.mark.parametrize("version", [4, 6])


def received(tmp_path, frames, reassemble=True, **filters):
    records = [one if isinstance(one, Record) else Record(one) for one in frames]
    settings = {"eth": {"pcap": {"reassemble": reassemble}}}
    with gpunetio.open("eth", source=saved(tmp_path, pcap(records)), backends=settings) as dev:
        rx = dev.receiver(**filters)
        return [record.frame for record in take(rx, room=1 << 23)], rx.stats().incomplete


@each_version
@pytest.mark.parametrize("seed", range(4))
def test_datagrams_are_whole_through_interleaving_reordering_repeats_and_loss(tmp_path, version, seed):
    chance, sent, expected, orphans = random.Random(seed), [], [], 0
    for identity in range(60):
        payload, port = chance.randbytes(chance.choice([1500, 2952, 8192, 65000])), chance.choice([7, 8])
        parts = fragments(payload, port, version=version, identity=identity)
        is_lossy = chance.random() < 0.2
        if is_lossy:
            del parts[chance.randrange(1, len(parts))]
            orphans += len(parts) * (port == 7)
        elif port == 7:
            expected += fragments(payload, port, version=version, identity=identity, size=None)
        chance.shuffle(parts)
        parts.insert(1, parts[0])
        sent += zip(sorted(identity + chance.uniform(0, 4) for _ in parts), parts, strict=True)
    found, incomplete = received(tmp_path, [frame + b"\0\0" for _, frame in sorted(sent)], udp_port=7)
    assert (sorted(found), incomplete) == (sorted(expected), orphans)


@each_version
def test_without_reassembly_a_port_filter_keeps_each_of_its_fragments(tmp_path, version):
    ours, others = (fragments(bytes(5000), port, version=version, identity=port) for port in (7, 8))
    mixed = list(itertools.chain(*zip(ours[::-1], others, strict=True)))
    orphan = fragments(bytes(2000), 7, version=version, identity=9)[1]
    assert received(tmp_path, [*mixed, orphan, *ours], False, udp_port=7) == (ours[::-1] + ours, 1)
    assert received(tmp_path, [*mixed, orphan], False) == ([*mixed, orphan], 0)


@pytest.mark.parametrize("gap", ["a conflict", "time", "other fragments"])
def test_an_id_that_comes_round_again_does_not_mix_two_datagrams(tmp_path, gap):
    old, new = (fragments(bytes([fill]) * 4000) for fill in (1, 2))
    before = old[:2] if gap == "a conflict" else old[2:]
    between = [fragments(bytes(9), 8, identity=2 + n, size=8)[0] for n in range(8200 * (gap == "other fragments"))]
    later = [Record(frame, EPOCH + 31 * SECOND * (gap == "time")) for frame in new]
    found = received(tmp_path, [*before, *between, *later], udp_port=4991)
    assert found == (fragments(bytes([2]) * 4000, size=None), len(before))


def test_fragments_that_a_snap_length_has_cut_are_counted(tmp_path):
    assert received(tmp_path, [Record(frame[:96], wire=len(frame)) for frame in fragments(bytes(4000))]) == ([], 3)


@pytest.mark.parametrize("reassemble", [True, False])
def test_damaged_fragments_harm_no_other_datagram(tmp_path, reassemble):
    chance, frames = random.Random(1), []
    for _ in range(1500):
        version, size = chance.choice([4, 6]), chance.choice([8, 16, 40])
        frame = bytearray(chance.choice(fragments(bytes(70), version=version, identity=chance.randrange(4), size=size)))
        for _ in range(chance.randrange(3)):
            frame[chance.choice([14, 16, 17, 18, 19, 20, 21, 23, 54, 55, 62, 64, 65]) % len(frame)] = chance.randrange(
                256
            )
        frames.append(Record(bytes(frame[: chance.choice([999, 999, 999, chance.randrange(80)])]), wire=len(frame)))
    sound = fragments(bytes(3000), identity=999)
    found, _ = received(tmp_path, frames + sound, reassemble, udp_port=4991)
    expected = fragments(bytes(3000), identity=999, size=None) if reassemble else sound
    assert found[-len(expected) :] == expected
