"""How a weight is stored, and how activations are prepared to meet it."""

from .int4 import CodebookInt4
from .int4_a4 import LowRankInt4
from .int8 import RotatedInt8
from .mxfp8 import BlockFp8
from .precision import Quantized

FORMAT_OF_PRECISION: dict[str, type[Quantized]] = {
    "int8": RotatedInt8,
    "mxfp8": BlockFp8,
    "int4": CodebookInt4,
    "int4-a4": LowRankInt4,
}
