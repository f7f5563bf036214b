"""Fine-tunes GPT-2 under DDP, or with --fsdp under FSDP2: torchrun --nproc-per-node 4 finetune.py"""

import common
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import gpunetio.torch  # noqa: F401 - it registers the backend


def train(options, device):
    """Gives each step's loss."""
    model, tokenizer = common.load(options.model, device)
    if options.fsdp:
        mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, device.type)
        for module in (*model.transformer.h, model):
            fully_shard(module, mesh=mesh)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4), []
    for batch in common.batches(tokenizer, options, device):
        mine = batch.tensor_split(dist.get_world_size())[dist.get_rank()]
        optimizer.zero_grad()
        loss = model(mine, labels=mine).loss
        loss.backward()
        optimizer.step()
        dist.all_reduce(total := loss.detach() * len(mine))
        losses.append(total.item() / len(batch))
        if dist.get_rank() == 0:
            print(f"step {len(losses)}: loss {losses[-1]:.5f}", flush=True)
    return losses


if __name__ == "__main__":
    parser = common.parser(__doc__)
    parser.add_argument("--fsdp", action="store_true")
    options, device = parser.parse_args(), common.choose_device()
    dist.init_process_group(options.backend)
    train(options, device)
    dist.destroy_process_group()
