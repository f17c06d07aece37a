import itertools
import os
import sys
import threading
from contextlib import closing

import psutil
import pytest
import torch
from safetensors import SafetensorError, safe_open

from quickdit.engine.files.tensor_file import PIECE_BYTES, THREADS, TensorFile
from quickdit.tests.support.bad_files import with_header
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


def changed_headers():
    """Of 24 bytes of data. Some changes are harmless."""
    first = {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]}
    second = {"dtype": "U8", "shape": [8], "data_offsets": [16, 24]}
    types = ["BOOL", "I8", "U16", "I32", "I64", "F64", "C64", "BF16", "F4", "F6_E2M3", "F8_E4M3", "F8_E8M0", "f32", 8]
    shapes = [[], [1], [2], [4], [2, 4], [16], [11], [0], [-2, -4], [8.0], [8, True], ["8"], "", {}, 8, None, [[8]]]
    places = [[0, 8], [15, 23], [17, 25], [24, 16], [16.0, 24], [16], [16, 24, 24], "ab", None]
    changes = [{"dtype": kind, "shape": shape} for kind in types for shape in shapes]
    for change in [*changes, *({"data_offsets": place} for place in places)]:
        yield {"b": second | change, "a": first}
    for field in second:
        yield {"a": first, "b": {name: value for name, value in second.items() if name != field}}
    for start in (0, 8, 16, 24):
        yield {"a": first, "b": second, "empty": {"dtype": "F16", "shape": [3, 0], "data_offsets": [start, start]}}
    for metadata in (None, {}, {"a": "b"}, {"a": 1}, {"a": None}, [], "text"):
        yield {"__metadata__": metadata, "a": first, "b": second}
    yield from ({"b": second}, {"a": first, "b": second, "c": second})


def test_a_header_is_accepted_exactly_when_the_library_accepts_it(tmp_path):
    def accepts(opening, refusal):
        try:
            with opening():
                return True
        except refusal:
            return False

    path, verdicts = tmp_path / "changed.safetensors", []
    for header in changed_headers():
        path.write_bytes(with_header(header, bytes(24)))
        verdicts.append(accepts(lambda: safe_open(path, "pt"), SafetensorError))
        assert accepts(lambda: closing(TensorFile(path)), ValueError) == verdicts[-1], header
    assert 15 < sum(verdicts) < len(verdicts) - 15


def test_no_handle_outlives_a_file_that_was_read_or_refused(saved):
    """Windows could neither replace nor delete it."""
    path = saved({"x": noise(CHUNK)})

    def is_open():
        return any(opened.path == str(path.resolve()) for opened in psutil.Process().open_files())

    with closing(TensorFile(path)) as file:
        file.read("x", DEVICE)
        assert is_open()
    assert not is_open()

    os.truncate(path, 1000)
    with pytest.raises(ValueError) as refusal:  # whose traceback keeps the reader alive
        TensorFile(path)
    assert "cut short" in str(refusal.value)
    assert not is_open()


def test_ctrl_c_at_any_point_of_a_read_ends_it(saved):
    path, endings = saved({"x": noise(CHUNK)}), []

    def read_until(last):
        """Python handles a signal as a function starts, and after a call into C."""
        points = itertools.count()

        def interrupt(_frame, event, _argument):
            if event in ("call", "c_return") and next(points) == last:
                raise KeyboardInterrupt

        try:
            with closing(TensorFile(path)) as file:
                sys.setprofile(interrupt)
                file.read("x", torch.device("cpu"))
                sys.setprofile(None)
        except KeyboardInterrupt:
            endings.append("interrupted")
        else:
            endings.append("read")

    while "read" not in endings:
        point = len(endings)
        (reader := threading.Thread(target=read_until, args=(point,), daemon=True)).start()
        reader.join(60)
        assert len(endings) > point, f"it hangs or fails at point {point}"
    assert len(endings) > 10
