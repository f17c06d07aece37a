"""Download a pinned model from Hugging Face into ComfyUI's model folders."""

import argparse
import sys
from pathlib import Path

from ..engine.hub import catalog
from ..engine.hub.download import CANCELLED, fetch
from ..engine.hub.source import from_catalog, from_fields
from .arguments import add_models_folder
from .bars import byte_bar


def describe(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("source", nargs="?", help="a name from --list, a repo, or a link to a file in one")
    what.add_argument("--list", action="store_true", help="show the catalog")
    parser.add_argument("file", nargs="?", default="", help="its path in the repo")
    parser.add_argument("--revision", default="", help="the commit's 40 hexadecimal digits")
    parser.add_argument("--sha256", default="", help="the file's hash")
    add_models_folder(parser)


def fetch_into(models: Path, download: catalog.Download) -> Path:
    if not (path := models / download.target).exists():
        print(download.announcement, file=sys.stderr)
    try:
        with byte_bar(path.name[:40]) as on_progress:
            fetch(download, path, on_progress)
    except KeyboardInterrupt:
        print(CANCELLED, file=sys.stderr)
        raise
    return path


def run(args: argparse.Namespace) -> None:
    if args.list:
        for name, entry in catalog.downloads().items():
            print(f"{name}\n  {entry.repo}/{entry.file} at {entry.revision}\n  {entry.sha256}, {entry.licence}")
        return
    if args.file or args.revision or "/" in args.source:
        download = from_fields(args.source, args.file, args.revision, args.sha256)
    else:
        download = from_catalog(args.source, args.sha256)
    print(f"{download.sha256}  {fetch_into(args.models, download)}")
