"""The benchmark, with its set-up."""

import sys

import environment

environment.install_for_development()
environment.python("-m", "quickdit.bench", *sys.argv[1:])
