"""Pinned downloads from Hugging Face. Nothing gets its real name before it is verified."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

from ..files.checkpoint import open_tensor_file
from ..files.model_files import CONFIG, LARGEST_JSON, find_files, index_name, read_json, shard_names
from ..log import OnProgress, logger, unreported
from .atomic_write import publish, require_space, sole_writer
from .catalog import Download
from .hashes import combined, hash_afresh, sha256_of
from .http_stream import NETWORK_ERRORS, WebPage, complete
from .pins import check_pin
from .waiting import wait_for

CANCELLED = "The download was cancelled. Run it again, and it resumes where it stopped."
_PAGE_ADVICE = (
    "Log in to your network or proxy, check HF_ENDPOINT, and try again: the download resumes where it stopped"
)


def fetch(
    download: Download, path: Path, on_progress: OnProgress = unreported, warn: Callable[[str], None] = logger.warning
) -> None:
    """Makes `path`, and a sharded model's other files beside it, what the pin says. Needs no request if they are."""
    if _is_there(download, path, on_progress):
        return
    with _folder_for(path, depth=download.target.count("/") - 1), sole_writer(path):
        if not _is_there(download, path, on_progress):
            _Transfer(download, path, on_progress, warn).run()


@contextmanager
def _folder_for(path: Path, depth: int) -> Iterator[None]:
    """Leaves none empty that it made, or that an earlier attempt did: those are the `depth` nearest."""
    ours = [folder for level, folder in enumerate(path.parents) if level < depth or not folder.exists()]
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield
    finally:
        with suppress(OSError):  # at the first that holds something
            for folder in ours:
                folder.rmdir()


def _is_there(download: Download, path: Path, on_progress: OnProgress) -> bool:
    try:
        files = find_files(path)
    except FileNotFoundError:
        return False
    if files.shard_index and not files.config:
        return False
    try:
        check_pin(files, download.sha256, on_progress)
    except ValueError as error:
        raise FileExistsError(f"{error} QuickDiT never overwrites a file: move or rename {path}") from None
    return True


class _Transfer:
    def __init__(self, download: Download, path: Path, on_progress: OnProgress, warn: Callable[[str], None]) -> None:
        self._download, self._path, self._on_progress, self._warn = download, path, on_progress, warn
        self._partials: dict[str, Path] = {}

    def run(self) -> None:
        try:
            names = [self._path.name]
            if index_name(self._path.name):
                self._get([*names, CONFIG])
                # The index goes last: it is what makes the folder a model.
                names = [*shard_names(self._current(self._path.name)), CONFIG, *names]
            self._get(names, whole=True)
            digests = self._verified(names)
        except ValueError:  # wrong bytes, which resuming would keep
            for partial in self._partials.values():
                partial.unlink(missing_ok=True)
            raise
        finally:
            for partial in self._partials.values():
                if partial.exists() and not partial.stat().st_size:
                    partial.unlink()
        for name in filter(self._partials.__contains__, names):
            publish(self._partials[name], self._path.with_name(name), digests[name])

    def _current(self, name: str) -> Path:
        return self._partials.get(name, self._path.with_name(name))

    def _url(self, name: str) -> str:
        file = PurePosixPath(self._download.file).with_name(name)
        return hf_hub_url(self._download.repo, str(file), revision=self._download.revision)

    def _get(self, names: list[str], whole: bool = False) -> None:
        remotes = {name: self._remote(name) for name in names if not self._current(name).exists()}
        sizes = {name: size for name, (size, _) in remotes.items()}
        # The hub gives a large file's SHA-256 as its tag, which saves downloading the wrong one.
        if whole and all(re.fullmatch("[0-9a-f]{64}", tag) for _, tag in remotes.values()):
            self._require_pin({name: remotes[name][1] if name in remotes else self._digest(name) for name in names})
        self._partials |= {name: self._path.with_name(f"{name}.{self._download.sha256[:12]}.part") for name in sizes}
        total, before = sum(sizes.values()), 0
        present = sum(self._partials[name].stat().st_size for name in sizes if self._partials[name].exists())
        require_space(self._path.parent, total - present)
        for name, size in sizes.items():
            with self._explained(name), self._partials[name].open("a+b") as file:
                complete(file, self._url(name), size, lambda done: self._on_progress(before + done, total), self._warn)  # noqa: B023
            before += size

    def _remote(self, name: str) -> tuple[int, str]:
        """Its size and its tag."""
        with self._explained(name):
            remote = wait_for(lambda: get_hf_file_metadata(self._url(name)), poll=lambda: self._on_progress(0, 0))
        if remote.size is None:
            raise ConnectionError(
                f"the server does not say how large {name} is, so it may show a login page. {_PAGE_ADVICE}"
            )
        if name.endswith(".json") and remote.size > LARGEST_JSON:
            raise ValueError(f"{name} is larger than the limit of {LARGEST_JSON:,} bytes")
        return remote.size, (remote.commit_hash and remote.etag) or ""  # a login page has a tag too, but no commit

    def _digest(self, name: str) -> str:
        if name in self._partials:
            return hash_afresh(self._partials[name], self._on_progress)[1]
        return sha256_of(self._current(name), self._on_progress)

    def _require_pin(self, digests: dict[str, str]) -> None:
        repo, revision, file, pin = self._download[:4]
        if (digest := combined(digests)) == pin:
            return
        if kept := [name for name in digests if self._path.with_name(name).exists()]:
            raise FileExistsError(
                f"with the {', '.join(kept)} already in {self._path.parent}, the model's SHA-256 is {digest}, "
                f"not {pin}. QuickDiT never overwrites a file: move them away"
            )
        sharded = " That one pin covers its config, its index and all its shards." if len(digests) > 1 else ""
        raise ValueError(
            f"{repo}/{file} at {revision[:8]} arrives with the SHA-256 {digest}, not {pin}.{sharded} Nothing of it "
            "was kept. Check the pin and the revision, and try again"
        )

    def _verified(self, names: list[str]) -> dict[str, str]:
        digests = {name: self._digest(name) for name in names}
        self._require_pin(digests)
        for name in names:
            if name.endswith(".json"):
                read_json(self._current(name))
            else:
                open_tensor_file(self._current(name), name).close()
        return digests

    @contextmanager
    def _explained(self, name: str) -> Iterator[None]:
        repo, revision = self._download[:2]
        log_in = "run `hf auth login` or set HF_TOKEN"
        try:
            yield
        except WebPage as page:
            raise ConnectionError(f"the server sent {page} in place of {name}. {_PAGE_ADVICE}") from None
        except errors.GatedRepoError:
            raise PermissionError(
                f"{repo} is gated. Accept its licence at https://huggingface.co/{repo}, then {log_in}"
            ) from None
        except errors.RepositoryNotFoundError:
            raise FileNotFoundError(f"there is no repo {repo}. Check its name or, if it is private, {log_in}") from None
        except errors.RevisionNotFoundError:
            raise FileNotFoundError(f"{repo} has no revision {revision}. Copy one from its history") from None
        except errors.EntryNotFoundError:
            raise FileNotFoundError(f"{repo} has no {name} in that folder at {revision[:8]}. Check the path") from None
        except errors.OfflineModeIsEnabled:
            raise ConnectionError(f"{name} is not downloaded yet, and HF_HUB_OFFLINE is set. Unset it") from None
        except errors.HfHubHTTPError as error:
            status = error.response.status_code
            advice = f"Check the name and your token: {log_in}" if status in (401, 403, 404) else "Try again later"
            raise ConnectionError(f"Hugging Face answered {status} for {name} of {repo}. {advice}") from None
        except NETWORK_ERRORS as error:
            if getattr(error, "errno", None):  # the disk's, since the network's come wrapped
                raise
            raise ConnectionError(
                f"cannot reach Hugging Face for {name} ({type(error).__name__}). Check your connection, proxy and "
                "HF_ENDPOINT, and try again: the download resumes where it stopped"
            ) from None
