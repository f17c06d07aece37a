"""The only code that knows ComfyUI."""

from comfy_api.latest import ComfyExtension, io

from .attention import QuickDiTAttention
from .common.editor import serve_the_editor
from .common.job_start import check_pins_first
from .demo import QuickDiTDemo
from .hub_loader import QuickDiTHubLoader
from .loader import QuickDiTLoader
from .pins import QuickDiTPins
from .qwen_image21.prefix_cache import drop_caches_on_free
from .report import QuickDiTReport

__all__: list[str] = []


class QuickDiTExtension(ComfyExtension):
    async def on_load(self) -> None:
        drop_caches_on_free()
        check_pins_first()
        serve_the_editor()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [QuickDiTLoader, QuickDiTHubLoader, QuickDiTPins, QuickDiTAttention, QuickDiTReport, QuickDiTDemo]
