"""Check every kernel on this machine, and say what each precision would do here."""

import argparse
import json

from ..engine.doctor.findings import as_text, examine
from ..engine.doctor.timings import as_markdown, timings
from ..engine.loading import default_dtype
from ..kernels.gpu import resolve_device
from ..kernels.selfcheck import KernelFault


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=str.lower, help="such as cuda:1 or cpu (default: the first GPU)")
    parser.add_argument("--bench", action="store_true", help="also time the kernels beside torch's")
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace) -> None:
    device = resolve_device(args.device)
    findings = examine(device, default_dtype(device))
    rows = timings(device, default_dtype(device)) if args.bench else []
    if args.json:
        print(json.dumps(findings | ({"timings": rows} if rows else {}), indent=1))
    else:
        print(as_text(findings, {"Timings": as_markdown(rows)} if rows else {}))
    if not findings["ok"]:
        raise KernelFault("not every kernel works on this machine")
