"""`write URL` appends the JSON lines on standard input. `tail URL MODE COUNT` prints "live", then that many records."""

import asyncio
import json
import os
import sys
from itertools import islice

from durable_streams import AsyncDurableStream, stream

AUTHORIZATION = f"Bearer {os.environ['TIDEPOST_TOKEN']}"


async def write(url: str) -> None:
    headers = {"Authorization": AUTHORIZATION}
    async with AsyncDurableStream(url, content_type="application/json", headers=dict(headers)) as handle:
        # The client makes one request of the appends that wait together, in their order.
        while lines := list(islice(sys.stdin, 200)):
            await asyncio.gather(*(handle.append(json.loads(line)) for line in lines))


def tail(url: str, mode: str, count: int) -> None:
    headers = {"Authorization": AUTHORIZATION}
    with stream(url, offset="-1", live="sse" if mode == "sse" else "long-poll", headers=dict(headers)) as reading:
        print("live", flush=True)
        for record in islice(reading.iter_json(), count):
            print(json.dumps(record))


if sys.argv[1] == "write":
    asyncio.run(write(sys.argv[2]))
else:
    tail(sys.argv[2], sys.argv[3], int(sys.argv[4]))
