"""Programs that some tests need and pip cannot install."""

import os
import shutil
import warnings

import pytest


def needed(*names):
    """The path of the first of these that is installed. Without one the test is skipped, or in CI fails."""
    if path := next(filter(None, map(shutil.which, names)), None):
        return path
    message = f"This needs {' or '.join(names)} on PATH. On Debian: apt-get install {names[0]}"
    if os.environ.get("CI"):
        pytest.fail(message)
    warnings.warn(message, stacklevel=2)  # pytest does not print a skip's reason unless asked
    pytest.skip(message)
