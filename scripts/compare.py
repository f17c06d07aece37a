"""The comparisons on your own weights and GPU, each with its set-up."""

import argparse
import sys

import environment

parser = argparse.ArgumentParser(add_help=False)
parser.add_argument("--pictures", action="store_true")

environment.install("[pipeline]" if parser.parse_known_args()[0].pictures else "[compare]")
environment.python("-m", "quickdit.bench.compare", *sys.argv[1:])
