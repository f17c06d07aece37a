"""The linear layers in the blocks of each real model, as (N, K): outputs and inputs. Modulation is among them.

They are from ComfyUI's modules and its detection of models, and the sizes of Wan and Flux 2 from their makers' configs.
"""


def _mlp(width, hidden, branches=1):
    """With two branches, one layer computes both a gate and its values."""
    return [(branches * hidden, width), (width, hidden)]


def _wan(width, hidden):
    return [(width, width), *_mlp(width, hidden)]


def _flux(width, hidden, branches):
    double = [(3 * width, width), (width, width), *_mlp(width, hidden, branches), (6 * width, width)]
    return [*double, (3 * width + branches * hidden, width), (width, width + hidden)]


LINEARS = {
    "LTX-2.3 and 2.5": [*((n, k) for n in (2048, 4096) for k in (2048, 4096)), *_mlp(4096, 16384), *_mlp(2048, 8192)],
    "MiniMax H3": [(3 * 7168, 5376), (5376, 7168), *_mlp(5376, 14336, 2), (18 * 5376, 2688)],
    "Z-Image": [(3 * 3840, 3840), (3840, 3840), *_mlp(3840, 10240), (4 * 3840, 256)],
    "Wan 1.3B": _wan(1536, 8960),
    "Wan 5B": _wan(3072, 14336),
    "Wan 14B": _wan(5120, 13824),
    "Krea 2": [(6144, 6144), (1536, 6144), *_mlp(6144, 16384), (2560, 2560), *_mlp(2560, 6912)],  # then its text blocks
    "Flux 1": _flux(3072, 12288, 1),
    "Flux 2 klein 4B": _flux(3072, 9216, 2),
    "Flux 2 klein 9B": _flux(4096, 12288, 2),
    "Flux 2 dev": _flux(6144, 18432, 2),
    "Qwen-Image": [(3072, 3072), *_mlp(3072, 12288), (6 * 3072, 3072)],
}
SHAPES = sorted({shape for listed in LINEARS.values() for shape in listed})
