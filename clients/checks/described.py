"""Holds a server to its own /v1/openapi.json: every operation is called, and its answer must be as described.

The arguments are the server's URL and some other server's key.
"""

import os
import sys
from typing import Any

import httpx
from openapi_schema_validator import OAS31Validator
from openapi_spec_validator import validate

token = os.environ["TIDEPOST_TOKEN"]
client = httpx.Client(base_url=sys.argv[1], headers={"Authorization": f"Bearer {token}"}, trust_env=False, timeout=100)
api = client.get("/v1/openapi.json").json()
validate(api)
uncalled = {
    operation["operationId"]: (method, path, operation)
    for path, item in api["paths"].items()
    for method, operation in item.items()
    if method != "parameters"
}
operations = dict(uncalled)


def call(name: str, status: int, target: str = "", body: Any = None, /, **query: str) -> Any:
    method, path, operation = operations[name]
    uncalled.pop(name, None)
    assert set(query) <= {parameter["name"] for parameter in operation.get("parameters", [])}, name
    path = path.format(stream=target, id=target, role=target, member="one")
    answer = client.request(method, path, params=query, json=body)
    assert answer.status_code == status, (name, answer.status_code, answer.text)
    described = operation["responses"][str(status) if status < 400 else "default"]
    assert all(header in answer.headers for header in described.get("headers", {})), name
    content = described.get("content", {"*/*": None})
    if "*/*" in content:
        return None
    schema = content[answer.headers["content-type"]]["schema"]
    OAS31Validator({**schema, "components": api["components"]}).validate(answer.json())
    return answer.json()


call("describeApi", 200)
call("addPeer", 200, "", {"name": "away", "key": sys.argv[2], "read": ["*"]})
call("setPeer", 200, "", {"name": "away", "follow": ["a*"]})
call("createStream", 201, "a/b", ["text", {"n": 1}])
call("appendToStream", 204, "a/b", [None])
call("appendEachRecord", 200, "a/b", [1, 2], id="input")
client.put("/v1/stream/bytes", content=b"\xff").raise_for_status()
receipt = call("appendToStream", 202, "a@away", [1])["id"]
call("getReceipt", 200, receipt)
call("showQueued", 200, receipt, payload="true")
for reading in ["describeStream", "readStream", "readRecords"]:
    call(reading, 200, "a/b")
call("readStream", 404, "missing")
for listing in ["readFeed", "getStatus", "listStreams", "verifyStreams", "listQueue", "shapeQueue", "listPeers"]:
    call(listing, 200)
call("readFeed", 200, order="lamport")
invite = call("invitePeer", 200, "", {"name": "guest", "address": "127.0.0.1:1", "read": ["*"]})["invite"]
call("joinPeer", 409, "", {"invite": invite})
call("rotateKey", 200)
call("importBundle", 422, "", "no bundle")
call("backUp", 200)
call("retireHistory", 200)
call("trimStream", 409, stream="a/b", before="2")
call("trimStream", 200, stream="a/b", before="2", force="true")
call("readRecords", 410, "a/b", after="0")
call("repairStream", 200, stream="a/b", accept_loss="true")
call("finishRecovery", 200)
call("requeueDead", 200, "", {"ids": [receipt]})
call("dropQueued", 200, all="true")
call("exportBundle", 200, peer="away")
call("markReported", 200, dead_until="0")
call("pauseQueue", 200)
call("resumeQueue", 200)
for order in ["holdPeer", "retryPeer", "releasePeer"]:
    call(order, 200, peer="away")
call("forgetStream", 404, stream="a@away")
call("removePeer", 200, peer="away", force="true")
call("sendHeartbeat", 200, "job", run="1", lease="1h")
call("showRole", 200, "job")
call("leaveRole", 200, "job", run="1")
call("addToken", 200, "", {"name": "app", "read": ["*"]})
call("listTokens", 200)
call("deleteStream", 204, "a/b")
call("removeToken", 200, name="app")
call("getCluster", 409)
for order in ["inviteMember", "handOver", "removeMember"]:
    call(order, 409, member="b")
call("recoverCluster", 409, force="true")
assert not uncalled, list(uncalled)
