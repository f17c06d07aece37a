"""The text of a workflow's note."""

from pathlib import PurePosixPath

from ...engine.hub.catalog import Download, identify
from .graph import Workflow, file_name

CHANGING_A_FILE = (
    "Every file is pinned, so a changed one stops the job. To use another, press **Unpin** on QuickDiT Pins and on "
    "QuickDiT Loader, run once, and press **Pin** on both."
)


def link_to(download: Download) -> str:
    return f"https://huggingface.co/{download.repo}/resolve/{download.revision}/{download.file}"


def folder_of(download: Download) -> str:
    return str(PurePosixPath(download.target).parent)


def _gigabytes(download: Download) -> float:
    known = identify([download.sha256])
    assert known and known.size
    return known.size / 1e9


def note_of(workflow: Workflow) -> str:
    needs = f"It needs **ComfyUI {workflow.comfyui}** or newer"
    if not (downloads := workflow.downloads):
        return f"{workflow.note}\n\n{needs}."
    files = "\n".join(
        f"- [{file_name(x)}]({link_to(x)}), {_gigabytes(x):.1f} GB, in `models/{folder_of(x)}`" for x in downloads
    )
    total = sum(map(_gigabytes, downloads))
    return (
        f"{workflow.note}\n\n{needs}. If nodes are missing or from an unknown pack, update ComfyUI. The download is "
        f"**{total:.1f} GB**, under the {downloads[0].licence}:\n\n{files}\n\n{CHANGING_A_FILE}"
    )
