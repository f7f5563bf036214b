"""GPT-2 with each layer split over the ranks: torchrun --nproc-per-node 4 tensor_parallel.py

A prompt's logits have the same bits alone and in a batch. A matrix product's bits depend on the batch too, so each
prompt gets products of its own, and only the all-reduces see the batch."""

import common
import torch
import torch.distributed as dist
from torch.nn import functional

import gpunetio.torch  # noqa: F401 - it registers the backend

PROMPTS = "A kernel can drive the network", "The quick brown fox", "Every rank adds the same numbers in the same order"


class Shard:
    """This rank's attention heads and hidden units of one layer. Each method gives its part of a sum."""

    def __init__(self, layer, heads):
        rank, size, attention, mlp = dist.get_rank(), dist.get_world_size(), layer.attn, layer.mlp
        if heads % size:
            raise SystemExit(f"The model's {heads} heads do not divide among {size} ranks.")

        def columns(tensor, kinds=1):
            return tensor.unflatten(-1, (kinds, size, -1))[..., rank, :].flatten(-2).clone()

        self.heads, self.norms = heads // size, (layer.ln_1, layer.ln_2)
        self.qkv = columns(attention.c_attn.weight, 3), columns(attention.c_attn.bias, 3)
        self.up = columns(mlp.c_fc.weight), columns(mlp.c_fc.bias)
        self.out, self.down = (one.c_proj.weight.chunk(size)[rank].clone() for one in (attention, mlp))
        self.biases = attention.c_proj.bias, mlp.c_proj.bias

    def attend(self, x):
        qkv = (self.norms[0](x) @ self.qkv[0] + self.qkv[1]).view(len(x), 3, self.heads, -1).permute(1, 2, 0, 3)
        return functional.scaled_dot_product_attention(*qkv, is_causal=True).transpose(0, 1).flatten(1) @ self.out

    def feed_forward(self, x):
        return functional.gelu(self.norms[1](x) @ self.up[0] + self.up[1], approximate="tanh") @ self.down


def logits(model, shards, prompts):
    body = model.transformer
    states = [body.wte(tokens) + body.wpe.weight[: len(tokens)] for tokens in prompts]
    for shard in shards:
        for part, bias in zip((shard.attend, shard.feed_forward), shard.biases, strict=True):
            dist.all_reduce(batch := torch.cat([part(x) for x in states]))
            states = [x + summed + bias for x, summed in zip(states, batch.split(list(map(len, states))), strict=True)]
    return [model.lm_head(body.ln_f(x)) for x in states]


@torch.no_grad()
def main(options):
    device = common.choose_device()
    dist.init_process_group(options.backend)
    model, tokenizer = common.load(options.model, device)
    shards = [Shard(layer, model.config.n_head) for layer in model.transformer.h]
    prompts = [torch.tensor(tokenizer.encode(prompt), device=device) for prompt in PROMPTS]
    for text, prompt, in_batch in zip(PROMPTS, prompts, logits(model, shards, prompts), strict=True):
        (alone,) = logits(model, shards, [prompt])
        torch.testing.assert_close(alone, model(prompt[None]).logits[0], atol=1e-3, rtol=1e-4)
        if dist.get_rank() == 0:
            following, differing = tokenizer.decode(alone[-1].argmax()), int((alone != in_batch).sum())
            print(f"{text} ->{following!r}: {differing} of {alone.numel()} logits differ in a batch")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(common.parser(__doc__).parse_args())
