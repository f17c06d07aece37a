"""Writes the workflows' JSON files from `workflows/source`, with its set-up."""

import environment

environment.install()
environment.python("-m", "quickdit.workflows.source.files")
