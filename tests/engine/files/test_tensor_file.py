import os
import threading
from contextlib import closing

import psutil
import pytest
import torch

from quickdit.engine.files.tensor_file import PIECE_BYTES, THREADS, TensorFile
from quickdit.tests.support.devices import DEVICE

CHUNK = THREADS * PIECE_BYTES


class Staged(str):
    """torch takes it for the device that it spells, and the reader for one that needs its staging buffer."""

    type = "another"


def noise(size):
    return torch.randint(256, (size,), dtype=torch.uint8)


@pytest.mark.parametrize("device", [DEVICE, Staged("cpu")], ids=["this device", "staged"])
def test_tensors_that_end_anywhere_among_the_threads_pieces_come_back_as_saved(saved, device):
    edges = [edge + more for edge in (PIECE_BYTES, CHUNK) for more in (-1, 0, 1)]
    tensors = {str(size): noise(size) for size in [0, 1, *edges, *torch.randint(3 * CHUNK, (3,)).tolist()]}
    with closing(TensorFile(saved(tensors))) as file:
        for key in [*tensors, *reversed(tensors)]:
            assert torch.equal(file.read(key, device).cpu(), tensors[key]), key


@pytest.mark.parametrize("size", [100_000, PIECE_BYTES + 1, CHUNK], ids=["one piece", "two", "all"])
def test_a_file_that_loses_its_last_byte_while_open_is_refused(saved, size):
    with closing(TensorFile(path := saved({"x": noise(size)}))) as file:
        os.truncate(path, path.stat().st_size - 1)
        with pytest.raises(ValueError, match="cut short while it was being read"):
            file.read("x", DEVICE)


def test_no_handle_or_thread_outlives_a_file_that_was_read_or_refused(saved):
    """Windows could neither replace nor delete it."""
    path, threads = saved({"x": noise(CHUNK)}), set(threading.enumerate())

    def is_open():
        return any(opened.path == str(path.resolve()) for opened in psutil.Process().open_files())

    with closing(TensorFile(path)) as file:
        file.read("x", DEVICE)
        assert is_open()
        assert set(threading.enumerate()) - threads
    assert not is_open()
    assert set(threading.enumerate()) <= threads

    os.truncate(path, 1000)
    with pytest.raises(ValueError) as refusal:  # whose traceback keeps the reader alive
        TensorFile(path)
    assert "cut short" in str(refusal.value)
    assert not is_open()
