"""QuickDiTPins: one node that pins every model file of a workflow."""

import posixpath
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from comfy_api.latest import io

from ..engine.files.model_files import index_name
from ..engine.hub import catalog
from ..engine.hub.hashes import sha256_of_each
from ..engine.hub.pin_list import Pin, PinList, as_text
from .common.messages import offer_pin, show, warn
from .common.named_files import PINS_NODE, NamedFiles, named_files
from .common.progress import progress_bar

_jobs = count()


def _refuse_other_files(digests: dict[str, str], pins: PinList) -> None:
    def described(digest: str) -> str:
        return f"{digest}, which is {known}" if (known := catalog.identify([digest])) else digest

    pinned = {name: pin.sha256 for name in digests for pin in pins.of(name)}
    if others := {name: digests[name] for name in pinned if digests[name] != pinned[name]}:
        differences = "".join(
            f"{name} is not the pinned file.\nIts SHA-256 is {described(digest)}.\n"
            f"The pin is {described(pinned[name])}.\n\n"
            for name, digest in others.items()
        )
        raise ValueError(
            f"{differences}Put the pinned file back. Or, to accept this one, press Unpin on the QuickDiT Pins node, "
            f"run, and press Pin; or replace its line in pins with:\n{as_text(others)}"
        )


def _digests(named: NamedFiles) -> dict[str, str]:
    """Also of what a Hub Loader will fetch, since it accepts no other bytes. Of shards it knows only the whole."""
    digests = {x.target: x.sha256 for x in named.downloads if not index_name(Path(x.target).name)}
    hashed = sha256_of_each(named.here.values(), progress_bar())
    return digests | {name: hashed[path] for name, path in named.here.items()}


def _awaited(named: NamedFiles, pins: PinList) -> dict[str, list[Pin]]:
    """The lines for each file that is not here. Those of a sharded model are all of its folder's."""

    def lines(name: str) -> list[Pin]:
        folder, file = posixpath.split(name)
        return pins.in_any_folder(folder if folder and index_name(file) else name)

    return {name: lines(name) for name in sorted({*named.absent, *(x.target for x in named.downloads)})}


def _listed(heading: str, names: Iterable[str]) -> list[str]:
    return ["\n".join([heading, *lines])] if (lines := sorted(set(names))) else []


def _facts(named: NamedFiles, digests: dict[str, str], pins: PinList, unused: set[Pin]) -> list[str]:
    if pins.pins:
        facts = _listed("As pinned:", filter(pins.of, named.here))
    elif digests:
        facts = [f"Nothing is pinned yet. Press Pin, or paste these lines into pins:\n{as_text(digests).rstrip()}"]
    else:
        facts = [] if named.absent or named.downloads else ["This workflow names no model file to pin."]
    facts += _listed("Yet to be downloaded and verified by the Hub Loader:", (x.target for x in named.downloads))
    return facts + _listed("Pinned, but the workflow no longer names them. Pin drops them:", (x.name for x in unused))


def _warnings(named: NamedFiles, digests: dict[str, str], pins: PinList, awaited: dict[str, list[Pin]]) -> list[str]:
    unpinned = as_text({name: digest for name, digest in digests.items() if pins.pins and not pins.of(name)})
    pinned = {name for name in named.absent if awaited[name]}
    return [
        *_listed("Not pinned, so not checked. Press Pin to add them:", unpinned.splitlines()),
        *_listed("Pinned, but not in the model folders yet. Download them, and run again:", pinned),
        *_listed("Not in the model folders, so they cannot be pinned:", named.absent - pinned),
        *_listed("These inputs get a file's name only while the job runs, so it is not checked:", named.computed),
    ]


class QuickDiTPins(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        tooltip = "Run once, then press Pin. Each line is a SHA-256, then the file, such as loras/style.safetensors."
        return io.Schema(
            node_id=PINS_NODE,
            display_name="QuickDiT Pins",
            category="QuickDiT",
            description=(
                "Pins every model file that this workflow names, whichever node loads it, and stops the job before "
                "any model loads if one differs. It needs no links."
            ),
            inputs=[io.String.Input("pins", multiline=True, default="", socketless=True, tooltip=tooltip)],
            hidden=[io.Hidden.prompt],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **_inputs: object) -> int:
        return next(_jobs)  # so it always runs. NaN would go into saved pictures' workflows, and is no JSON

    @classmethod
    def execute(cls, pins: str) -> io.NodeOutput:
        """Nothing is checked in `validate_inputs`: ComfyUI would drop this node for it, and run the others."""
        listed, named = PinList(pins), named_files(cls.hidden.prompt)
        _refuse_other_files(digests := _digests(named), listed)
        awaited = _awaited(named, listed)
        used = {pin for name in digests for pin in listed.of(name)}
        kept = {pin for lines in awaited.values() for pin in lines} - used
        facts = _facts(named, digests, listed, set(listed.pins) - used - kept)
        warnings = _warnings(named, digests, listed, awaited)
        for warning in warnings:
            warn(warning)
        for fact in facts:
            show(fact)
        offer_pin(to_pin := as_text(dict(kept) | digests))
        return io.NodeOutput(ui={"text": warnings + facts, "pins": [to_pin]})
