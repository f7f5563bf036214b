"""Shares a machine's NICs out among its GPUs. Every process works out the same shares, so none need ask another."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass

from gpunetio.backend._topology import NicLink, PciPath, gpu_addresses, pci_lineage


@dataclass(frozen=True)
class NicRanking:
    """The ports as one GPU sees them."""

    order: Sequence[NicLink]  #: all, in the order to try
    share: Sequence[NicLink]  #: its own, and then the equally near ones that are down


def rank_nics(gpu: str | None, links: Sequence[NicLink]) -> NicRanking:
    """As the core ranks candidates that have a `link`. `gpu` is an executor's `pci_address`."""
    own = pci_lineage(gpu)
    gpus = sorted({own, *filter(None, map(pci_lineage, gpu_addresses() if own and len(links) > 1 else ()))})
    paths = [{link: PciPath.between(each, link.lineage) for link in links} for each in gpus]
    shares = _deal(paths, [link for link in links if link.is_up])
    path, share = paths[gpus.index(own)], shares[gpus.index(own)]
    users = collections.Counter(link for each in shares for link in each)
    live_cards = {_card(link) for link in links if link.is_up}

    def place(link: NicLink) -> tuple[float, ...]:
        # A dead NIC goes first, so that the user hears of it, if GPUs must share one for lack of it. A port with no
        # cable, beside one that has, is usual.
        is_missed = bool(share) and users[share[0]] > 1 and _card(link) not in live_cards
        state = 0 if is_missed else 1 if link.is_up else 2
        return path[link], state, *_quality(link), (share.index(link) if link in share else len(links)), users[link]

    down = [link for link in links if share and not link.is_up and path[link] == path[share[0]]]
    return NicRanking(sorted(links, key=place), [*share, *down])


def _deal(paths: Sequence[dict[NicLink, PciPath]], links: Sequence[NicLink]) -> list[list[NicLink]]:
    """Each GPU takes the least used of its best ports, the GPUs with the nearest going first. They then take turns at
    those that are left, but none takes a second that another GPU is nearer to."""
    shares: list[list[NicLink]] = [[] for _ in paths]
    if not links:
        return shares
    nearest = {link: min(path[link] for path in paths) for link in links}
    best = [min((path[link], *_quality(link)) for link in links) for path in paths]
    users: collections.Counter[NicLink | str] = collections.Counter()  # of each port, and of each card
    for _ in links:
        for gpu in sorted(range(len(paths)), key=best.__getitem__):
            path, share = paths[gpu], shares[gpu]
            choices = [link for link in links if (path[link], *_quality(link)) == best[gpu]]
            if share:
                choices = [link for link in choices if not users[link] and nearest[link] == path[link]]
            if choices:  # a card's ports share its PCIe link
                share.append(min(choices, key=lambda link: (users[link], -nearest[link], users[_card(link)])))
                users.update((share[-1], _card(share[-1])))
    return shares


def _quality(link: NicLink) -> tuple[float, bool]:
    return -link.gbps, not link.is_infiniband


def _card(link: NicLink) -> str:
    return link.lineage[-1].name.partition(".")[0] if link.lineage else link.name.partition(":")[0]
