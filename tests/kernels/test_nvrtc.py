import pytest
from cuda.bindings import nvrtc as library

from quickdit.kernels.nvrtc import build

KERNEL = '#include "step.cuh"\n__global__ void count(int* x) { *x = START + STEP; }'


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "step.cuh").write_text("constexpr int STEP = 1;")
    (tmp_path / "count.cu").write_text(KERNEL)
    return tmp_path / "count.cu"


def test_a_build_is_read_back_from_disk_until_nvrtc_changes(source, monkeypatch):
    built = build(source, {"START": 1000}, 86)
    monkeypatch.setattr(library, "nvrtcCreateProgram", lambda *_: 1 / 0)
    assert build(source, {"START": 1000}, 86) == built and built.startswith(b"\x7fELF")
    monkeypatch.setattr(library, "nvrtcVersion", lambda: (0, 99, 0))
    with pytest.raises(ZeroDivisionError):
        build(source, {"START": 1000}, 86)


def test_no_change_is_answered_with_an_earlier_build(source):
    build(source, {"START": 1000}, 86)
    assert b", 1001;" in build(source, {"START": 1000}, 86, "PTX")
    assert b".target sm_90a" in build(source, {"START": 1000}, 90, "PTX")
    assert b", 2001;" in build(source, {"START": 2000}, 86, "PTX")
    source.with_name("step.cuh").write_text("constexpr int STEP = 7;")
    assert b", 2007;" in build(source, {"START": 2000}, 86, "PTX")
    source.write_text(KERNEL.replace("+", "-"))
    assert b", 1993;" in build(source, {"START": 2000}, 86, "PTX")


def test_a_failed_build_says_why_each_time(source):
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r'cannot build count\.cu.*"START" is undefined'):
            build(source, {}, 86)
