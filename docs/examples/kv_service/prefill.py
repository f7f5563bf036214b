"""Reads prompts for any number of decode workers, and writes the keys and values straight into their caches.

python prefill.py [--host HOST] [--port PORT]

Whoever reaches the port may read and write this worker's cache, so keep it on a network that you trust.
"""

import asyncio
import json
import sys

from paged_model import LONGEST_ADDRESS, PagedModel, parser

import gpunetio


async def answer(model, link, request):
    async with model.reserve(len(request["tokens"])) as pages:
        token = model.next_token(request["tokens"], 0, pages)
        notice = json.dumps({"id": request["id"], "token": token}).encode()
        await link.put_pages(request["pages"], pages, notice=notice, background=True, timeout=30)


async def main(options):
    async def serve(reader, writer):
        """The socket only carries the two addresses."""
        try:
            with gpunetio.Link(dev, model.cache) as link:
                writer.write(link.address + b"\n")
                link.connect(await asyncio.wait_for(reader.readline(), 30))
                async for notice in link:
                    await answer(model, link, json.loads(notice))
            print("A decode worker has left.", file=sys.stderr)
        except (gpunetio.Error, OSError) as error:
            print(f"A decode worker was lost: {error}", file=sys.stderr)
        finally:
            writer.close()

    with gpunetio.open("rdma", also=["dma"]) as dev:
        model = PagedModel(dev, options.model)
        server = await asyncio.start_server(serve, options.host, options.port, limit=LONGEST_ADDRESS)
        print("Listening on port", server.sockets[0].getsockname()[1], flush=True)
        await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(parser(__doc__).parse_args()))
