"""What other nodes can do to a model and QuickDiT does not honour. Ignoring it would give a wrong picture."""

from collections.abc import Iterable
from typing import NoReturn

from ...engine.log import some


def refuse(what: str, names: Iterable[object] = ()) -> NoReturn:
    detail = f" ({listed})" if (listed := some(names)) else ""
    raise RuntimeError(f"QuickDiT does not support {what}{detail}. Remove that node, or use Load Diffusion Model.")
