"""A mixture-of-experts layer on four processes: route, dispatch, a grouped matrix product, combine. It needs PyTorch.

The host never learns the routing, so on a GPU the layer is one CUDA graph, replayed for every batch.
With --no-p2p the rows go through the network backend.
"""

import sys
import tempfile

import torch
from torch.nn.functional import grouped_mm

import gpunetio

RANKS, BATCHES = 4, 3
EXPERTS, TOP_K, TOKENS, HIDDEN = 16, 4, 32, 256


def layer(exchange, x, gate, up, down):
    weights, ids = (x.float() @ gate).softmax(1).topk(TOP_K)
    got = exchange.dispatch(x, ids, compact=True, capacity=RANKS * TOKENS * TOP_K)
    ends = got.counts.cumsum(0, dtype=torch.int32)
    y = grouped_mm(grouped_mm(got.tokens, up, offs=ends).relu(), down, offs=ends)
    return exchange.combine(y, got, weights)


def in_one_process(x, gate, up, down):
    weights, ids = (x.float() @ gate).softmax(1).topk(TOP_K)
    every = (x @ up).relu() @ down
    return (every[ids, torch.arange(len(x), device=x.device)[:, None]] * weights[..., None]).sum(1).bfloat16()


def as_graph(function):
    function()  # PyTorch sets its libraries up on first use
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = function()
    return lambda: graph.replay() or out


def main(rank, path, p2p):
    gpus = torch.cuda.device_count()
    torch.set_default_device(f"cuda:{rank % gpus}" if gpus else "cpu")
    torch.manual_seed(0)
    gate, (up, down) = torch.randn(HIDDEN, EXPERTS), (torch.randn(2, EXPERTS, HIDDEN, HIDDEN) / 16).bfloat16()
    own, x = [one.chunk(RANKS)[rank] for one in (up, down)], torch.zeros(TOKENS, HIDDEN).bfloat16()
    if gpus:
        torch.cuda.set_device(x.device)

    with (
        gpunetio.open("rdma", gpu=x.device.index) as dev,
        gpunetio.Team(dev, torch.distributed.FileStore(path, -1), rank=rank, size=RANKS, p2p=p2p) as team,
        gpunetio.moe.Exchange(team, experts=EXPERTS, hidden=HIDDEN, top_k=TOP_K, max_tokens=TOKENS) as exchange,
    ):

        def run():
            return layer(exchange, x, gate, *own)

        replay = as_graph(run) if gpus else run
        torch.manual_seed(1 + rank)
        for _ in range(BATCHES):
            x.normal_()
            torch.testing.assert_close(replay(), in_one_process(x, gate, up, down), rtol=0.02, atol=0.02)
            team.check()  # a graph has no launch to wait for
        if rank == 0:
            how, backend = "as a CUDA graph" if gpus else "eagerly", team.queue(1).backend
            print(f"{BATCHES} batches of {RANKS} x {TOKENS} tokens match one process: {how}, through {backend}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        arguments = f"{folder}/store", "--no-p2p" not in sys.argv
        torch.multiprocessing.start_processes(main, arguments, RANKS, start_method="fork")
