"""The comparison with `exact` and stock on your own checkpoint, with its set-up."""

import sys

import environment

environment.install("[compare]")
environment.python("-m", "quickdit.bench.compare", *sys.argv[1:])
