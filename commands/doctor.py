"""Check every kernel on this machine, and say what each precision would do here."""

import argparse
import json

from ..engine.doctor.findings import as_text, examine, sections_of
from ..engine.qwen_image21.benchmark.report import add_race
from ..engine.qwen_image21.config import Config
from ..engine.selection import default_dtype
from ..kernels.gpu import resolve_device
from ..kernels.selfcheck import KernelFault


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=str.lower, help="such as cuda:1 or cpu (default: the first GPU)")
    parser.add_argument("--bench", action="store_true", help="also race each precision against ComfyUI's own kernels")
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace) -> None:
    device = resolve_device(args.device)
    findings, failure = examine(device, default_dtype(device), Config().uses, retry=True), None
    sections = sections_of(findings)
    try:
        if args.bench:
            add_race(device, findings, sections)
    except RuntimeError as error:  # CUDA's, which may be the peer's fault. The report matters most on such a card
        failure = f"the timing stopped, because CUDA failed: {error}"
    print(json.dumps(findings, indent=1) if args.json else as_text(sections))
    if failure or not findings["ok"]:
        raise KernelFault(failure or "not every kernel works on this machine")
