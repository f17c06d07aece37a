"""The precisions, one file each, and the formats in which files store them."""

from . import decoded
from .exact import FloatWeight
from .int4 import CodebookInt4
from .int4_a4 import LowRankInt4
from .int8 import RotatedInt8
from .mxfp8 import BlockFp8
from .nvfp4 import Nvfp4
from .precision import Precision

# The one list, in the order of the nodes' choices. Every other is derived from it.
_ALL: list[Precision] = [FloatWeight, RotatedInt8, BlockFp8, CodebookInt4, LowRankInt4, Nvfp4]
DEFAULT = RotatedInt8  # for a float file or a mixed one. It needs no Triton, and ComfyUI's own layers can hold it

PRECISIONS = {precision.NAME: precision for precision in _ALL}
QUANTIZED = {name: precision for name, precision in PRECISIONS.items() if precision.QUANTIZES}
STORED_FORMATS = {name: stored for precision in _ALL for name, stored in precision.STORED.items()} | decoded.STORED
