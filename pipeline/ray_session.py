"""Starts or joins Ray, with nothing sent beyond the cluster. It imports Ray late, since Ray reads these variables."""

import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ..engine.log import in_one_line

LOCAL = "local"
NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # on Linux too, despite its name
# Even with its reports off, a new cluster asks the clouds' metadata servers where it runs. A proxy without a host
# makes those requests fail before they are sent.
NO_HTTP = {"http_proxy": "http://", "https_proxy": "http://", "no_proxy": "", "NO_PROXY": ""}
OWN_CLUSTER = NO_REPORTS | LOOPBACK_ONLY | NO_HTTP


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


@contextmanager
def _working_in(folder: str) -> Iterator[None]:
    before = Path.cwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


@contextmanager
def ray_session(address: str) -> Iterator[None]:
    with _environment(OWN_CLUSTER if address == LOCAL else NO_REPORTS), tempfile.TemporaryDirectory() as empty:
        import ray

        try:
            # Ray puts this folder first on the workers' path, where a clone's `kernels` would shadow Hugging Face's.
            with _working_in(empty):
                ray.init(address, include_dashboard=False, logging_level=logging.ERROR)
        except (ConnectionError, RuntimeError, ValueError) as error:
            advice = "Give local, or the address that `ray start --head` printed"
            raise ConnectionError(f"cannot use Ray at {address} ({in_one_line(error)}). {advice}") from None
        try:
            yield
        finally:
            ray.shutdown()
