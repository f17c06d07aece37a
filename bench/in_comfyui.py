"""Times a whole KSampler job in a real ComfyUI, on the tests' stand-in for the text encoder."""

import tempfile
from pathlib import Path

from ..engine.qwen_image21.config import Config
from ..tests.support import workflows
from ..tests.support.host import Host
from .measure import Row
from .workloads import WORKLOADS

STEPS = 25


def whole_jobs(config: Config, path: Path) -> list[Row]:
    workload, rows = WORKLOADS[0], []
    with tempfile.TemporaryDirectory() as base, Host(Path(base)) as host:
        (host.models / path.name).symlink_to(path)
        for seed, name in enumerate(["first, with loading", "second", "third"]):
            graph = workflows.sample_file(
                path.name, config.context_dim, text=workload.text, side=16 * workload.side, steps=STEPS, seed=seed
            )
            result = host.run(graph)
            if result.error or not result.latent().isfinite().all():
                raise SystemExit(f"ComfyUI's job failed: {result.error}\n{result.log}")
            notices = [line for line in result.log.splitlines() if "QuickDiT" in line and "Requested" not in line]
            rows.append(
                {
                    "job": name,
                    "job_s": result.seconds,
                    "per_step_ms": result.seconds * 1e3 / STEPS,
                    "log": " ".join(notices),
                }
            )
    return rows
