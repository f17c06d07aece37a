"""A URL's bytes into a file, through whichever huggingface_hub ComfyUI came with: 0.26 or any later one."""

import html
import inspect
import re
from collections.abc import Callable
from functools import partial
from typing import Any, BinaryIO

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status
from tqdm import tqdm

from .waiting import wait_for

HEAD_BYTES = 64  # enough of a file's start to know it again
CHUNK_BYTES = 1 << 20
TIMEOUT_SECONDS = 60
# Since 1.0 the hub's network errors are httpx's, which are not OSErrors. It does not promise this name for them.
NETWORK_ERRORS = (OSError, getattr(errors, "HTTPError", OSError))
_HTML = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|!--|\?xml|html|head|meta|title|script|body)", re.I)


class WebPage(Exception):
    """The server answered with a page in place of the file. Not an OSError, which would be tried again."""

    def __init__(self, page: bytes) -> None:
        title = re.search(r"<title[^>]*>([^<]*)", page.decode(errors="replace"), re.I)
        super().__init__(f"the web page {html.unescape(title[1]).strip()[:80]!r}" if title else "a web page")


class _GrowingFile:
    """Refuses to grow past what the disk was checked for.

    It gives up the bytes that it has only once an answer has begun that is not a login page.
    """

    def __init__(self, file: BinaryIO, size: int, warn: Callable[[str], None]) -> None:
        self._file, self._size, self._warn = file, size, warn
        file.seek(0)
        self._head = file.read(HEAD_BYTES)
        self._position = file.seek(0, 2)
        if not HEAD_BYTES <= self._position <= size:
            self._position = 0

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        """Newer hubs go back to the start when an answer is not the range that they asked for."""
        self._position = position

    def truncate(self) -> None:
        """Left to `write`."""

    def _is_page(self, chunk: bytes) -> bool:
        """HTML, or any text where a model has none: only its header and its last tensors may be text."""
        if b"\0" in chunk:
            return False
        # GGUF does not say how long its header is, but each text in it follows a length that has zero bytes.
        header_end = 0 if self._head.startswith(b"GGUF") else 8 + int.from_bytes(self._head[:8], "little")
        among_weights = header_end <= self._position < self._size - len(chunk) and chunk.isascii()
        return bool(_HTML.match(chunk)) or (b"\0" in self._head and (among_weights or not self._position))

    def write(self, chunk: bytes) -> None:
        if self._file.closed:
            raise ValueError("the download was cancelled")
        if self._is_page(chunk):
            raise WebPage(chunk)
        # A server that ignores ranges sends the whole file. Older hubs append it, and do not show us the response.
        if self._head and (not self._position or (len(self._head) == HEAD_BYTES and chunk.startswith(self._head))):
            if len(self._head) == HEAD_BYTES:
                self._warn("The server cannot resume a download, so QuickDiT starts this one again.")
            self._file.truncate(0)
            self._position, self._head = 0, b""
        if self._position + len(chunk) > self._size:
            raise ValueError("the server sent more than it announced")
        self._head += chunk[: HEAD_BYTES - len(self._head)]
        self._position += self._file.write(chunk)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def _resuming_get() -> Callable[..., None] | None:
    """`hf_hub_download` starts from nothing in each new process. This one resumes, but is not a public name."""
    try:
        from huggingface_hub.file_download import http_get
    except ImportError:
        return None
    accepted = inspect.signature(http_get).parameters.keys()
    if not {"resume_size", "headers", "expected_size"} <= accepted:
        return None
    # We show the progress. Any `proxies` turns off hf_transfer, which leaves holes in a file that it does not finish.
    wishes: dict[str, Any] = {"_tqdm_bar": tqdm(disable=True), "proxies": {}}
    return partial(http_get, **{name: wishes[name] for name in wishes.keys() & accepted})


def _get_whole(url: str, file: _GrowingFile) -> None:
    session, headers = huggingface_hub.get_session(), build_hf_headers()
    with session.stream("GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT_SECONDS) as response:
        hf_raise_for_status(response)
        file.seek(0)
        for chunk in response.iter_bytes(CHUNK_BYTES):
            file.write(chunk)


def _get_rest(url: str, growing: _GrowingFile, size: int, warn: Callable[[str], None]) -> None:
    if (get := _resuming_get()) is None:
        warn(
            f"QuickDiT cannot resume downloads with huggingface_hub {huggingface_hub.__version__}, so one that stops "
            "will start again from the beginning. Update QuickDiT."
        )
        return _get_whole(url, growing)
    while True:
        before = growing.tell()
        try:
            return get(url, growing, resume_size=before, headers=build_hf_headers(), expected_size=size)
        except NETWORK_ERRORS:  # older hubs give up when a connection drops
            if growing.tell() <= before:
                raise


def complete(file: BinaryIO, url: str, size: int, on_size: Callable[[int], None], warn: Callable[[str], None]) -> None:
    """Brings a file that is open to read and append up to `size` bytes. If `on_size` raises, close the file."""
    growing = _GrowingFile(file, size, warn)
    wait_for(lambda: _get_rest(url, growing, size, warn), poll=lambda: on_size(growing.tell()))
    on_size(growing.tell())
