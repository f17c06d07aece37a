import pytest

from quickdit.kernels.common import disk_cache, driver, nvrtc, tensor_map
from quickdit.kernels.common.nvrtc import build

KERNEL = '#include "step.cuh"\n__global__ void count(int* x) { *x = START + STEP; }'


@pytest.fixture
def source(tmp_path, monkeypatch):
    (tmp_path / "cache").mkdir()
    monkeypatch.setattr(disk_cache, "cached_assets_path", lambda *_: tmp_path / "cache")
    (tmp_path / "step.cuh").write_text("constexpr int STEP = 1;")
    (tmp_path / "count.cu").write_text(KERNEL)
    return tmp_path / "count.cu"


def test_a_build_is_read_back_from_disk_until_nvrtc_changes(source, monkeypatch):
    built = build(source, {"START": 1000}, 86)
    monkeypatch.setattr(nvrtc, "_compile", lambda *_: 1 / 0)
    assert build(source, {"START": 1000}, 86) == built and built.startswith(b"\x7fELF")
    monkeypatch.setattr(nvrtc, "version", lambda: (99, 0))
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


def test_a_damaged_build_is_made_again(source):
    built = build(source, {"START": 1000}, 86)
    for path in source.with_name("cache").iterdir():
        path.write_bytes(path.read_bytes()[:-100])
    assert build(source, {"START": 1000}, 86) == built


def test_a_cache_that_cannot_be_written_costs_only_a_warning(source, caplog):
    source.with_name("cache").rmdir()
    assert build(source, {"START": 1000}, 86).startswith(b"\x7fELF")
    assert "cannot save its kernels" in caplog.text


def test_a_gpu_that_nvrtc_does_not_know_takes_its_familys_code(source):
    assert b".target sm_121" in build(source, {"START": 1}, 129, "PTX")


def test_the_drivers_constants_are_cuda_pythons():
    cuda = pytest.importorskip("cuda.bindings.driver")  # torch brings it on Linux
    assert (
        driver.MAX_DYNAMIC_SHARED_SIZE_BYTES
        == cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    )
    assert driver.ERROR_OUT_OF_MEMORY == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY
    assert tensor_map.SWIZZLE_128B == cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B
    assert tensor_map.L2_PROMOTION_128B == cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B
    for dtype, number in tensor_map.DATA_TYPES.items():
        name = str(dtype).removeprefix("torch.").replace("int8", "uint8").upper()
        assert number == getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{name}")
