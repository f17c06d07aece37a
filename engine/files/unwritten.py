"""Finds the zeros that an unfinished download leaves in a file whose whole size it reserved at the start.

Sound files have zeros too, but in whole layers, rows or columns. A download stops anywhere.
"""

from bisect import bisect_left
from itertools import pairwise

from .tensor_file import TensorFile

PROBES = 256  # spread over the file, since a download over several connections leaves gaps in the middle
PROBE_BYTES = 4096
FEWEST_CUT_BYTES = 32  # a sound row may end in fewer zeros by chance
FEWEST_BLANK_TENSORS = 5  # more than one layer has, so that a small shard may end in a layer of zeros


class IncompleteModel(ValueError):
    """No loader could run it rightly, even if it opens."""


def require_written(file: TensorFile) -> None:
    if _ends_blank(file) or any(_cuts_a_row(file, start) for start in _starts_of_zeros(file)):
        raise IncompleteModel(
            f"{file.name} holds only zeros where some of its weights belong, so its download or copy did not finish. "
            "Let it finish, or download it again"
        )


def _is_blank(file: TensorFile, start: int, size: int = PROBE_BYTES) -> bool:
    return not any(file.bytes_at(start, min(size, PROBE_BYTES)))


def _ends_blank(file: TensorFile) -> bool:
    """Whether every tensor that starts in the last quarter starts with zeros."""
    last = [span for span in file.spans.values() if span and span.start > file.end * 3 // 4]
    return len(last) >= FEWEST_BLANK_TENSORS and all(_is_blank(file, span.start, len(span)) for span in last)


def _starts_of_zeros(file: TensorFile) -> list[int]:
    """Of the stretches that the probes hit."""
    last = max(file.end - PROBE_BYTES, 0)
    probes = [(at, _is_blank(file, at)) for at in (last * i // PROBES for i in range(PROBES + 1))]
    return [
        bisect_left(range(after), True, before, key=lambda at: _is_blank(file, at))
        for (before, was_blank), (after, is_blank) in pairwise(probes)
        if is_blank and not was_blank
    ]


def _cuts_a_row(file: TensorFile, at: int) -> bool:
    """Whether zeros from there on take a part of a row that is filled in the row above."""
    for key, span in file.spans.items():
        if at in span and len(shape := file.entries[key].shape) == 2:  # of more axes, any may end in zeros
            row_bytes = max(len(span) // shape[0], 1)
            row, column = divmod(at - span.start, row_bytes)
            if row and column and row_bytes - column >= FEWEST_CUT_BYTES:
                above = file.bytes_at(at - row_bytes, min(row_bytes - column, PROBE_BYTES))
                return above.count(0) < len(above) * 3 // 4  # bf16 values stored as fp32 are half zeros
    return False
