"""Check every kernel on this machine, and say what each precision would do here."""

import argparse
import json

from ..engine.doctor.findings import as_text, examine
from ..engine.doctor.race import REPEATS, race_on
from ..engine.doctor.tables import markdown
from ..engine.doctor.timings import timings
from ..engine.loading import default_dtype
from ..kernels.gpu import has_lost_context, resolve_device
from ..kernels.selfcheck import KernelFault


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=str.lower, help="such as cuda:1 or cpu (default: the first GPU)")
    parser.add_argument("--bench", action="store_true", help="also race each precision against ComfyUI's own kernels")
    parser.add_argument("--json", action="store_true")


def run(args: argparse.Namespace) -> None:
    device = resolve_device(args.device)
    findings, sections = examine(device, default_dtype(device), retry=True), {}
    if args.bench and not has_lost_context(device):
        findings["timings"] = timings(device, default_dtype(device))
        findings["race"], findings["fastest"] = race_on(device)
        sections = {name.title(): markdown(findings[name]).splitlines() for name in ("timings", "race")}
        sections["Race"].insert(0, f"A step here is {REPEATS} blocks of the model's 32, on random weights.\n")
        sections["Fastest"] = [findings["fastest"]]
    print(json.dumps(findings, indent=1) if args.json else as_text(findings, sections))
    if not findings["ok"]:
        raise KernelFault("not every kernel works on this machine")
