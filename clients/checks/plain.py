"""The Python client with its default settings.

read URL    prints the number of records that one read gives.
create URL  creates a text stream, and appends to it.
listen URL  prints the records of a live read, until that ends.
"""

import os
import sys

from durable_streams import DurableStream, stream

action, url = sys.argv[1:]
headers = {"Authorization": f"Bearer {os.environ['TIDEPOST_TOKEN']}"}

if action == "read":
    with stream(url, live=False, headers=dict(headers)) as reading:
        print(len(reading.read_json()))
elif action == "create":
    DurableStream.create(url, content_type="text/plain", headers=dict(headers)).append("high tide")
else:
    with stream(url, offset="-1", live="sse", headers=dict(headers)) as reading:
        for record in reading.iter_json():
            print(record, flush=True)
