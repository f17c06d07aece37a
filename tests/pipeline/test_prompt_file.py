import itertools
import json
from pathlib import Path

import pytest
from PIL import Image

from quickdit.pipeline import prompt_file
from quickdit.pipeline.jobs import Job, check_job

OUT = Path("out")
DEFAULTS = Job("", 5, None, (), OUT)
FOX = {"prompt": "a red fox", "seed": 7, "size": "64x96", "references": ["in/cat.png"], "name": "fox"}
AS_SAVED = {
    "clean": lambda text: text,
    "BOM": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\t\n\n"),
    "spaces": lambda text: "  " + text.replace("\n", " \u00a0\n  "),
    "no last newline": str.rstrip,
    "two files with a BOM, joined": lambda text: "\ufeff" + text.replace("\n", "\n\ufeff", 1),
}


@pytest.fixture
def read(tmp_path):
    (tmp_path / "in").mkdir()
    Image.new("RGB", (8, 8)).save(tmp_path / "in" / "cat.png")

    def read(content, name="prompts.jsonl", defaults=DEFAULTS):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return prompt_file.read_jobs(tmp_path / name, defaults, check_job)

    return read


@pytest.fixture
def fox(tmp_path):
    return Job("a red fox", 7, (64, 96), (tmp_path / "in" / "cat.png",), OUT / "fox.png")


@pytest.mark.parametrize("saved", AS_SAVED.values(), ids=AS_SAVED)
def test_a_file_reads_the_same_however_it_was_saved(read, fox, saved):
    prompts = ['{red|blue} car, "quoted"', "# 红狐\u2028on snow", "7"]
    expected = [Job(prompt, 5, None, (), OUT / f"0000{n}.png") for n, prompt in enumerate(prompts, 1)]
    assert read(saved("\n".join(prompts) + "\n"), "prompts.txt") == expected
    lines = json.dumps(FOX) + "\n" + json.dumps({"prompt": prompts[1]}, ensure_ascii=False) + "\n"
    for name in ("prompts.jsonl", "PROMPTS.NDJSON", "prompts.jsonl.txt"):
        assert read(saved(lines), name) == [fox, expected[1]]


def test_the_order_of_keys_does_not_count(read, fox):
    assert {read(json.dumps(dict(order)))[0] for order in itertools.permutations(FOX.items())} == {fox}


@pytest.mark.parametrize(
    "change",
    [
        *({"seed": seed} for seed in ("7", " 07 ", 7.0)),
        *({"size": size} for size in ([64, 96], "64 X 96", "64\N{MULTIPLICATION SIGN}96")),
        *({"references": names} for names in ("in/cat.png", ["in\\cat.png"], [' "./in/cat.png" '])),
        *({"name": name} for name in ("fox.png", " fox.PNG ")),
    ],
    ids=str,
)
def test_a_value_reads_the_same_however_it_was_typed(read, fox, change):
    assert read(json.dumps(FOX | change)) == [fox]


def test_keys_in_any_case_and_empty_values(read, fox):
    assert read(json.dumps({f" {key.title()}": value for key, value in FOX.items()})) == [fox]
    line = json.dumps({"prompt": "a", "seed": None, "size": "", "references": None, "name": ""})
    assert read(line, defaults=fox._replace(output=OUT)) == [fox._replace(prompt="a", output=OUT / "00001.png")]
    line = json.dumps({"prompt": "a", "seed": 0, "references": [], "name": 12})
    assert read(line, defaults=fox._replace(output=OUT)) == [Job("a", 0, (64, 96), (), OUT / "12.png")]


@pytest.mark.parametrize(
    "line, message",
    [
        ("a red fox", "not JSON"),
        ('{"prompt": "a",}', "not JSON"),
        ('["a"]', "needs a prompt"),
        ("[" * 100_000, "recursion"),
        ('{"prompt": "a", "prompt": "b"}', "prompt twice"),
        ("\udce9t\udce9", "Save the file as UTF-8"),
        ({"prompt": " "}, "needs a prompt"),
        ({"prompt": 3}, "needs a prompt"),
        ({"prompt": "a" * 65_537}, "the limit is 65,536"),
        ({"steps": 3}, "the key 'steps'"),
        *(({"seed": seed}, "seed must be") for seed in (-1, 2**64, 1.5, True, "seven", 1e17, [1])),
        *(({"size": size}, "must be a size") for size in ("big", 0, [64, 64, 64], "64x")),
        ({"size": "1280x720"}, "such as 1280x704"),
        ({"size": 8192}, "more than the limit"),
        ({"references": ["dog.png"]}, "dog.png"),
        ({"references": ["prompts.jsonl"]}, "cannot identify image"),
        ({"references": [3]}, "list of file names"),
        ({"references": ["in/cat.png"] * 17}, "at most 16"),
        *(({"name": name}, "name must be") for name in ("../x", "a\\b", "C:x", "nul", "..", "图" * 99, ["a"])),
        ({"name": "a.jpg"}, "PNG files"),
        ({"name": "FOX"}, "as that of line 1 is"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_line_is_named_by_its_number(read, line, message):
    bad = line if isinstance(line, str) else json.dumps({"prompt": "a"} | line)
    with pytest.raises(ValueError, match=f"mistakes:\n  line 3: .*{message}.*$"):
        read(f'{json.dumps(FOX)}\r\n\r\n{bad}\r\n{{"prompt": "b"}}'.encode(errors="surrogateescape"))


def test_several_bad_lines_are_named_at_once(read):
    with pytest.raises(ValueError, match="mistakes") as raised:
        read("no\n" * 50)
    assert [line.split(":")[0] for line in str(raised.value).splitlines()[1:]] == [f"  line {n}" for n in range(1, 11)]


def test_a_picture_may_not_replace_a_reference(read, tmp_path):
    lines = json.dumps(FOX) + '\n{"prompt": "a", "name": "cat"}'
    with pytest.raises(ValueError, match="line 1: line 2's picture would replace its reference"):
        read(lines, defaults=DEFAULTS._replace(output=tmp_path / "in"))


def test_an_empty_a_huge_and_a_utf_16_file_are_refused(read, monkeypatch):
    with pytest.raises(ValueError, match="has no prompts"):
        read("\ufeff\n \n")
    for encoding in ("utf-16", "utf-16-le"):
        with pytest.raises(ValueError, match=r"line 1: .*Save the file as UTF-8"):
            read("a fox\n".encode(encoding), "prompts.txt")
    monkeypatch.setattr(prompt_file, "LARGEST", 10)
    with pytest.raises(ValueError, match="larger than the limit"):
        read("a fox on snow", "prompts.txt")
