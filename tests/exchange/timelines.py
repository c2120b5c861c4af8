"""Reading traces."""

import json
import tempfile
from pathlib import Path

import mgknn


def read(path):
    """The file, with each event's lane by name."""
    whole = json.loads(Path(path).read_text())
    events = whole["traceEvents"]
    lanes = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    return [{**e, "lane": lanes[e["pid"]]} for e in events if e["ph"] != "M"], whole["otherData"]


def traced(call):
    with tempfile.TemporaryDirectory() as folder:
        with mgknn.trace(path := Path(folder, "run.json")):
            call()
        return read(path)[0]


def exchanges(events):
    return [event for event in events if event["name"] == "exchange"]


def nccl_ranks(events):
    """Each worker that exchanged over NCCL, with its last generation."""
    spans = exchanges(events)
    return {e["lane"]: e["args"]["generation"] for e in spans if e["args"]["transport"] == "nccl"}
