"""What QuickDiT Pins adds to a job in a real ComfyUI, and how soon Cancel ends a stalled download."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..engine.doctor.tables import Row
from ..tests.support.comfyui import ComfyUI
from ..tests.support.fake_hub import REPO, REVISION, FakeHub, sha256
from ..tests.support.workflows import demo, node

JOBS, OTHER_FILES, STALL_SECONDS = 100, 3000, 1


def _pins(comfyui: Any, files: int) -> Row:
    """Every other node is cached, so that the difference is not lost in a sampler's noise."""
    plain = demo("a red circle") | {
        f"file {n}": node("PrimitiveString", value=f"{n}.safetensors") for n in range(files)
    }
    pins = comfyui.run(plain | {"pins": node("QuickDiTPins", pins="")}).outputs["pins"]["pins"][0]
    graphs = {"without_ms": plain, "with_ms": plain | {"pins": node("QuickDiTPins", pins=pins)}}
    times: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(JOBS):
        for name, graph in graphs.items():
            start = time.perf_counter()
            if error := comfyui.run(graph).error:
                raise SystemExit(f"ComfyUI's job failed: {error}")
            times[name].append((time.perf_counter() - start) * 1e3)
    medians = {name: statistics.median(values) for name, values in times.items()}
    return {"pinned files": len(pins.splitlines()), **medians, "added_ms": medians["with_ms"] - medians["without_ms"]}


def _cancel(comfyui: Any, hub: Any, stall: str, silent: list[str]) -> Row:
    hub.reset()
    hub.files, hub.silent, hub.fault = {"a.safetensors": (content := bytes(30 << 20))}, silent, "stall"
    source = {"repo": REPO, "file": "a.safetensors", "revision": REVISION, "sha256": sha256(content)}
    loader = node("QuickDiTHubLoader", model="custom", precision="auto", attention="auto", **source)
    pressed = []

    def stalled() -> None:
        hub.stalled.wait()
        time.sleep(STALL_SECONDS)
        pressed.append(time.perf_counter())

    with comfyui.cancelling(stalled):
        result = comfyui.run({"model": loader, "uses": node("PreviewAny", source=["model", 0])})
    if not result.interrupted:
        raise SystemExit(f"The download was not cancelled: {result.error}")
    return {"stalled": stall, "stops_after_s": time.perf_counter() - pressed[0]}


def pins_and_cancel() -> Iterator[tuple[str, list[Row]]]:
    with tempfile.TemporaryDirectory() as base, FakeHub() as hub, ComfyUI(Path(base), (), hub.environment) as comfyui:
        for number in range(OTHER_FILES):
            (comfyui.base / "models" / "loras" / f"{number}.safetensors").write_text(str(number))
        yield "QuickDiT Pins", [_pins(comfyui, files) for files in (4, 20)]
        stalls = {"before the size": ["HEAD"], "before the first byte": ["GET"], "half way": []}
        yield "cancelling a download", [_cancel(comfyui, hub, *stall) for stall in stalls.items()]
