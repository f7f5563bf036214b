"""What both workers share: a GPT-2 whose keys and values lie in pages."""

import argparse
import asyncio
import contextlib

import torch
import transformers

PAGE_TOKENS = 16
LONGEST_ADDRESS = 8 << 20


def parser(description):
    arguments = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    arguments.add_argument("--host", default="127.0.0.1", help="where the prefill worker listens")
    arguments.add_argument("--port", type=int, default=7700)
    arguments.add_argument("--model", default="distilbert/distilgpt2", help="a GPT-2's name or folder")
    return arguments


def pages_for(tokens):
    return -(-tokens // PAGE_TOKENS)


class PagedModel:
    def __init__(self, dev, name):
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        # "auto" would be host memory on a machine with no NIC, where the model could not use it.
        where, memory = ("cpu", "host") if dev.info.gpu is None else (f"cuda:{dev.info.gpu}", "gpu")
        self.gpt2 = transformers.GPT2LMHeadModel.from_pretrained(name).to(where).eval().requires_grad_(False)
        config = self.gpt2.config
        pages = 2 * pages_for(config.n_positions)
        shape = pages, PAGE_TOKENS, config.n_head, config.n_embd // config.n_head
        names = [f"{kind}{layer}" for layer in range(config.n_layer) for kind in "kv"]
        self.cache = {name: dev.alloc(shape, "float32", memory=memory) for name in names}
        self.most_tokens = config.n_positions
        self._tensors = {name: torch.from_dlpack(buffer) for name, buffer in self.cache.items()}
        self._free, self._freed = list(range(pages)), asyncio.Condition()

    @contextlib.asynccontextmanager
    async def reserve(self, tokens):
        """Pages for so many tokens, as soon as they are free."""
        async with self._freed:
            await self._freed.wait_for(lambda: len(self._free) >= pages_for(tokens))
            pages = [self._free.pop() for _ in range(pages_for(tokens))]
        try:
            yield pages
        finally:
            async with self._freed:
                self._free += pages
                self._freed.notify_all()

    def next_token(self, tokens, start, pages):
        """Takes a whole prompt, or one token after `start` others. Their keys and values go to `pages`."""
        body, end = self.gpt2.transformer, start + len(tokens)
        tokens, pages, places = (torch.tensor(x, device=self.gpt2.device) for x in (tokens, pages, range(start, end)))
        x = body.wte(tokens) + body.wpe(places)
        for layer, block in enumerate(body.h):
            query, *new = block.attn.c_attn(block.ln_1(x)).view(len(tokens), 3, block.attn.num_heads, -1).unbind(1)
            known = []
            for kind, rows in zip("kv", new, strict=True):
                tensor = self._tensors[f"{kind}{layer}"]
                tensor[pages[places // PAGE_TOKENS], places % PAGE_TOKENS] = rows
                known.append(tensor[pages].flatten(0, 1)[:end].transpose(0, 1))
            heads = torch.nn.functional.scaled_dot_product_attention(query.transpose(0, 1), *known, is_causal=not start)
            x = x + block.attn.c_proj(heads.transpose(0, 1).flatten(1))
            x = x + block.mlp(block.ln_2(x))
        return int(self.gpt2.lm_head(body.ln_f(x[-1])).argmax())
