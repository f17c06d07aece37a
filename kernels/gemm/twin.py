import torch.nn.functional as F
from torch import Tensor

from . import SWIGLU_RUN, Epilogue

PANEL = 2048  # weight rows widened to fp32 at a time


def int8_gemm(
    a: Tensor,
    a_scale: Tensor,
    b: Tensor,
    b_scale: Tensor,
    out: Tensor,
    epilogue: Epilogue,
    vector: Tensor | None = None,
) -> None:
    """y = (a [M, K] * a_scale [M]) @ (b [N, K] * b_scale [N]).T, left in `out` as `epilogue` says; `vector` [N]."""
    # fp32 exists on every device, and holds these integer sums exactly up to 2^24.
    rows = a.float()
    if vector is not None and epilogue is Epilogue.ADD_GATED:
        b_scale = b_scale * vector.float()
    for start in range(0, len(b), PANEL):
        panel = slice(start, start + PANEL)
        y = F.linear(rows, b[panel].float()) * a_scale[:, None] * b_scale[panel]
        if epilogue is Epilogue.SWIGLU:
            gates, ups = y.unflatten(1, (-1, 2, SWIGLU_RUN)).unbind(2)
            out[:, start // 2 : (start + PANEL) // 2] = (F.silu(gates) * ups).flatten(1)
        elif epilogue is Epilogue.ADD_GATED:
            out[:, panel] += y.to(out.dtype)
        else:
            out[:, panel] = y if vector is None else y + vector[panel].float()
