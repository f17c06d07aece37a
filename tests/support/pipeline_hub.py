"""A pipeline's folder on the fake hub, as the catalog's `model`."""

import json
from contextlib import contextmanager
from functools import partial

from huggingface_hub import constants, snapshot_download

from quickdit.engine.hub import catalog
from quickdit.pipeline import model_source

from .fake_hub import FakeHub, aim_at, write_catalog


@contextmanager
def serving_pipeline(folder, transformers, default_transformer, tmp_path, monkeypatch):
    """`transformers` are the catalog's files, each with its bytes."""
    listing = write_catalog(tmp_path / "catalog.json", transformers, transformer=default_transformer).read_text()
    monkeypatch.setattr(catalog, "_data", lambda: json.loads(listing))
    monkeypatch.setattr(model_source, "DEFAULT", "model")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setenv("HF_TOKEN", "hf_notarealtoken")
    with FakeHub() as hub:
        hub.files = {x.relative_to(folder).as_posix(): x.read_bytes() for x in folder.rglob("*.*")} | transformers
        aim_at(hub.url, monkeypatch)
        download = partial(snapshot_download, endpoint=hub.url, cache_dir=tmp_path / "hf")
        monkeypatch.setattr(model_source, "snapshot_download", download)
        yield hub
