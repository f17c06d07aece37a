"""`quickdit generate`, with its set-up."""

import sys

import environment

environment.install()
environment.python("-m", "quickdit.cli", "generate", *sys.argv[1:])
