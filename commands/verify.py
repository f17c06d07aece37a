"""Hash a model afresh, say what it is, and check it against a pin."""

import argparse

from ..engine.blocks import require_all_blocks
from ..engine.convert import SOURCE_KEY
from ..engine.families import open_model_file
from ..engine.files.model_files import find_files, typed_path
from ..engine.hub.catalog import identify_pin
from ..engine.hub.pins import check_pin, parse_pin
from ..engine.log import logger
from .bars import byte_bar


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=typed_path, help="a safetensors or GGUF file, or diffusers' folder of shards")
    parser.add_argument("--sha256", help="fail unless it has this hash")


def run(args: argparse.Namespace) -> None:
    files, pin = find_files(args.file), parse_pin(args.sha256)
    if args.sha256 is not None and not pin:  # such as a script's unset variable, which must not pass for a match
        raise ValueError("--sha256 is empty")
    with open_model_file(files) as checkpoint, byte_bar("hashing") as on_progress:
        require_all_blocks(checkpoint)
        identity, source = check_pin(files, pin, on_progress, fresh=True), checkpoint.metadata.get(SOURCE_KEY)
    if identity.doubt:
        logger.warning(identity.doubt)
    print(f"{identity.sha256}  {args.file}")
    print(f"It {'matches the pin, and ' if pin else ''}is {identity}.")
    if source and source.isalnum():
        print(f"Its header says that it was converted from {identify_pin(source) or source}.")
