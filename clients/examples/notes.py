"""Usage: TIDEPOST_TOKEN=... python notes.py http://127.0.0.1:7411/v1/stream/notes@north

It needs `pip install durable-streams`.
"""

import json
import os
import sys

from durable_streams import DurableStream

token: str = os.environ["TIDEPOST_TOKEN"]
notes = DurableStream.create(sys.argv[1], content_type="application/json", headers={"Authorization": f"Bearer {token}"})
notes.append("high tide")
notes.append("low tide")

# With offset="-1" and live="sse", iter_json gives the records as they commit.
with notes.stream(live=False) as reading:
    print(json.dumps(reading.read_json()))
