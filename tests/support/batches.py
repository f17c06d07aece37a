"""Prompt files for the demo, and what `generate` leaves in a folder."""

import itertools
import json
import sys
import time

from .demo_prompts import REQUESTS

COMMAND = [sys.executable, "-m", "quickdit.cli"]
WAIT_SECONDS = 300


def write_prompts(path, count):
    """Each with a seed of its own. Returns what each asks for."""
    requests = list(itertools.islice(itertools.cycle(REQUESTS[::7]), count))
    lines = [{"prompt": "a {} {} on a {} background".format(*wish), "seed": n} for n, wish in enumerate(requests)]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return requests


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def wait_for_pictures(folder, count, process):
    deadline = time.monotonic() + WAIT_SECONDS
    while len(list(folder.glob("*.png"))) < count:
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)
