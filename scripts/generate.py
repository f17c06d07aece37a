"""`quickdit generate`, with its set-up and the extras that its options need."""

import argparse
import sys

import environment

parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
parser.add_argument("--model", dest="pipeline")
parser.add_argument("--ray")
extras = [extra for extra, value in vars(parser.parse_known_args()[0]).items() if value]

environment.install(f"[{','.join(extras)}]" if extras else "")
environment.python("-m", "quickdit.cli", "generate", *sys.argv[1:])
