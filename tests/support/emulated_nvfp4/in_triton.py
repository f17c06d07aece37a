"""Prints, as JSON, what Triton makes of one NVFP4 product and of one INT8 product for RTX 50."""

import json

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit
def product(a_ptr, a_scales_ptr, b_ptr, b_scales_ptr, out_ptr, SCALED: tl.constexpr):
    m, n, k, block = tl.arange(0, 16)[:, None], tl.arange(0, 8), tl.arange(0, 32), tl.arange(0, 4)[None, :]
    a, b = tl.load(a_ptr + m * 32 + k[None, :]), tl.load(b_ptr + n[None, :] * 32 + k[:, None])
    if SCALED:
        a_scales, b_scales = tl.load(a_scales_ptr + m * 4 + block), tl.load(b_scales_ptr + n[:, None] * 4 + block)
        y = tl.dot_scaled(a, a_scales, "e2m1", b, b_scales, "e2m1")
    else:
        y = tl.dot(a, b)
    tl.store(out_ptr + m * 8 + n[None, :], y)


def compiled(scaled):
    codes = "*u8" if scaled else "*i8"
    types = dict(zip(product.arg_names, [codes, "*fp8e4nv", codes, "*fp8e4nv", "*fp32", "constexpr"], strict=True))
    source = triton.compiler.ASTSource(product, types, {"SCALED": scaled})
    code = triton.compile(source, GPUTarget("cuda", 120, 32), {"num_warps": 1}).asm
    return {"layouts": code["ttgir"], "ptx": code["ptx"]}


if __name__ == "__main__":
    print(json.dumps({"nvfp4": compiled(True), "int8": compiled(False)}))
