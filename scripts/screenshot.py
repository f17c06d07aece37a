"""Takes `docs/editor.png` and the demo's thumbnail again, with its set-up. It needs Chromium."""

import environment

environment.install_for_development()
environment.python("-m", "quickdit.workflows.source.pictures")
