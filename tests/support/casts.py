"""Finds each place where a kernel's source asks for 64 bits, and gives the source without it."""

import re
from pathlib import Path
from typing import NamedTuple

from quickdit.kernels.common.nvrtc import KERNELS

TYPE = r"\b(?:[iu]64|(?:unsigned )?long(?: long)?|u?int(?:64|ptr)_t|s?size_t|ptrdiff_t)\b"
IN_CUDA = rf"//.*|(?P<cast>\({TYPE}\)|{TYPE}(?=\()|\b\d\w*?(?i:u?ll?|ll?u)\b)|(?P<type>{TYPE}(?!;))"
IN_TRITON = r"#.*|(?P<cast>\.to\(tl\.u?int64\))|(?P<type>\btl\.u?int64\b)"
# It counts in 32 bits and takes the room of 64. A plain int would shift a struct's fields, which any test notices.
NARROW = """template <typename Word> struct alignas(8) Narrow {
    Word word;
    Narrow(long long wide = 0) : word(wide) {}
    operator Word() const { return word; }
};
template <typename Word> long long min(Narrow<Word> x, long long y) { return std::min<long long>(x, y); }
template <typename Word> long long min(long long x, Narrow<Word> y) { return std::min<long long>(x, y); }
"""


class Cast(NamedTuple):
    path: Path
    source: str
    span: tuple[int, int]
    replacement: str

    def __str__(self):
        lines = self.source[: self.span[0]].split("\n")
        return f"{self.path.relative_to(KERNELS).as_posix()}:{len(lines)}:{len(lines[-1]) + 1}"

    def is_within(self, file, text):
        places = re.finditer(re.escape(text), self.source)
        return self.path == KERNELS / file and any(x.start() <= self.span[0] < x.end() for x in places)

    def source_without(self):
        start, end = self.span
        return NARROW * ("Narrow" in self.replacement) + self.source[:start] + self.replacement + self.source[end:]


def _one_name_a_declaration(source):
    """`i64 a, b;` becomes `i64 a; i64 b;`, so that each can be narrowed alone."""

    def split(statement):
        def comma(found):
            before = statement[0][: found.start()]
            return f"; {statement[1]} " if len(re.findall("[({]", before)) == len(re.findall("[)}]", before)) else ", "

        return re.sub(", ", comma, statement[0])

    return re.sub(rf"^ *((?:const )?{TYPE}) \w+[^;()]*(?:= [^;]*)?;", split, source, flags=re.MULTILINE)


def _replacement(found, in_triton):
    if found["cast"]:
        return found[0].rstrip("uUlL") if found[0][0].isdigit() else ""
    return found[0].replace("64", "32") if in_triton else f"Narrow<{'unsigned' if found[0][0] == 'u' else 'int'}>"


def casts_in(path):
    in_triton = path.suffix == ".py"
    source = path.read_text() if in_triton else _one_name_a_declaration(path.read_text())
    places = re.finditer(IN_TRITON if in_triton else IN_CUDA, source)
    return [Cast(path, source, found.span(), _replacement(found, in_triton)) for found in places if found.lastgroup]


CASTS = [
    cast for path in sorted(KERNELS.rglob("*")) if path.suffix in (".cu", ".cuh", ".py") for cast in casts_in(path)
]
