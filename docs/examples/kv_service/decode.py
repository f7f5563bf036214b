"""Continues each line of its input, several at once. A prefill worker reads the prompts, and may die and come back.

echo "The quickest way to move data is" | python decode.py [--host HOST] [--port PORT] [--check]
"""

import asyncio
import itertools
import json
import sys
import threading

import torch
import transformers
from paged_model import LONGEST_ADDRESS, PagedModel, pages_for, parser

import gpunetio

MOST_TRIES = 5


class Prefill:
    """The link to the prefill worker, which is made again whenever it ends."""

    def __init__(self):
        self._link, self._connected = None, asyncio.Event()
        self._numbers, self._answers = itertools.count(), {}

    async def stay_connected(self, dev, cache, host, port):
        while True:
            try:
                reader, writer = await asyncio.open_connection(host, port, limit=LONGEST_ADDRESS)
            except OSError:
                await asyncio.sleep(0.1)
                continue
            try:
                with gpunetio.Link(dev, cache) as link:
                    writer.write(link.address + b"\n")
                    link.connect(await asyncio.wait_for(reader.readline(), 30))
                    print(f"Connected through {link.backend}.", file=sys.stderr)
                    self._link = link
                    self._connected.set()
                    async for notice in link:
                        answer = json.loads(notice)
                        self._answers.pop(answer["id"]).set_result(answer["token"])
            except (gpunetio.Error, OSError) as error:
                print(error, file=sys.stderr)
            finally:
                writer.close()
            print(f"Lost the prefill worker, with {len(self._answers)} requests unanswered.", file=sys.stderr)
            self._connected.clear()
            while self._answers:
                self._answers.popitem()[1].set_result(None)
            await asyncio.sleep(0.1)

    async def fill(self, tokens, pages):
        """Gives the first new token. None means that the worker was lost, and can no longer write the pages."""
        while not (self._link and self._link.alive):
            self._connected.clear()
            await self._connected.wait()
        link, number = self._link, next(self._numbers)
        self._answers[number] = answer = asyncio.get_running_loop().create_future()
        try:
            await link.notify(json.dumps({"id": number, "tokens": tokens, "pages": pages}).encode(), background=True)
        except gpunetio.Error:
            link.close()
        if (token := await answer) is None:
            while not link.released:  # a worker that was only stopped may wake in mid-copy
                await asyncio.sleep(0.01)
        return token


async def complete(model, prefill, prompt, count):
    async with model.reserve(len(prompt) + count) as pages:
        for _ in range(MOST_TRIES):
            if (token := await prefill.fill(prompt, pages[: pages_for(len(prompt))])) is not None:
                break
        else:
            raise RuntimeError(f"The prefill worker was lost {MOST_TRIES} times over one prompt. See what it printed.")
        tokens = [token]
        for place in range(len(prompt), len(prompt) + count - 1):
            tokens.append(model.next_token(tokens[-1:], place, pages))
            await asyncio.sleep(0)  # the other requests' turn
        return tokens


def in_one_process(gpt2, prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(gpt2(torch.tensor([tokens], device=gpt2.device), use_cache=False).logits[0, -1].argmax()))
    return tokens[len(prompt) :]


async def input_lines():
    """By a daemon thread, since asyncio's own would keep a failed worker from exiting."""
    loop, lines = asyncio.get_running_loop(), asyncio.Queue()

    def read():
        with open(sys.stdin.fileno(), encoding="utf-8-sig", errors="replace", closefd=False) as text:
            for line in text:
                loop.call_soon_threadsafe(lines.put_nowait, line.removesuffix("\n"))
        loop.call_soon_threadsafe(lines.put_nowait, None)

    threading.Thread(target=read, daemon=True).start()
    while (line := await lines.get()) is not None:
        yield line


async def main(options):
    async def answer(text):
        prompt = tokenizer.encode(text)
        if not 0 < len(prompt) <= model.most_tokens - options.tokens:
            print(f"A prompt has 1 to {model.most_tokens - options.tokens} tokens, not {len(prompt)}.", file=sys.stderr)
            return
        tokens = await complete(model, prefill, prompt, options.tokens)
        result = {"prompt": text, "continuation": tokenizer.decode(tokens)}
        if options.check:
            result["as_one_process"] = tokens == in_one_process(model.gpt2, prompt, options.tokens)
        print(json.dumps(result), flush=True)

    with gpunetio.open("rdma", also=["dma"]) as dev:
        model, prefill = PagedModel(dev, options.model), Prefill()
        tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
        async with asyncio.TaskGroup() as background:
            connecting = background.create_task(prefill.stay_connected(dev, model.cache, options.host, options.port))
            async with asyncio.TaskGroup() as requests:
                async for line in input_lines():
                    requests.create_task(answer(line))
            connecting.cancel()


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--tokens", type=int, default=12, help="to add to each prompt")
    arguments.add_argument("--check", action="store_true", help="compare with the model run plainly in this process")
    asyncio.run(main(arguments.parse_args()))
