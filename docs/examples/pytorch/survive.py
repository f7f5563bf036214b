"""Training that loses a rank, and goes on from that step with no checkpoint: python survive.py

It starts its own ranks, since torchrun stops all when one dies."""

import multiprocessing
import os
import signal
import sys
import tempfile

import common
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gpunetio.torch


def train(rank, folder, options):
    os.environ["LOCAL_RANK"] = str(rank)
    device = common.choose_device()
    dist.init_process_group("gpunetio", f"file://{folder}/store", rank=rank, world_size=options.ranks)
    model, tokenizer = common.load(options.model, device)
    optimizer, wrapped, step = torch.optim.AdamW(model.parameters(), lr=1e-4), None, 0
    batches = common.batches(tokenizer, options, device)
    while step < len(batches):
        try:
            wrapped = wrapped or DistributedDataParallel(model, init_sync=False)  # the ranks' weights are alike
            mine = batches[step].tensor_split(dist.get_world_size())[dist.get_rank()]
            optimizer.zero_grad()
            loss = wrapped(mine, labels=mine).loss * len(mine) / common.BATCH
            if (rank, step + 1) == (1, options.kill_at):
                os.kill(os.getpid(), signal.SIGKILL)
            (loss * dist.get_world_size()).backward()
            dist.all_reduce(total := loss.detach())
            dist.barrier()  # it fails on every living rank or on none, and before any weight has changed
        except RuntimeError as error:
            if "The group lost" not in str(error):  # DDP hides the error's own type
                raise
            wrapped = loss = None  # which takes the old wrapper's hooks off the model
            gpunetio.torch.shrink()
            report(f"{dist.get_world_size()} ranks repeat step {step + 1}, after: {error}")
            continue
        optimizer.step()
        step += 1
        report(f"step {step}: loss {total.item():.5f}")
    dist.destroy_process_group()


def report(words):
    if dist.get_rank() == 0:
        print(words, flush=True)


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--kill-at", type=int, default=10, help="the step in which rank 1 is killed")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        new = multiprocessing.get_context("spawn").Process
        ranks = [new(target=train, args=(rank, folder, options)) for rank in range(options.ranks)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
    sys.exit(any(process.exitcode for process in ranks[:1] + ranks[2:]))
