import sys


def our_module(name):
    """ComfyUI names the plugin's package after its folder."""
    loader = sys.modules["nodes"].NODE_CLASS_MAPPINGS["QuickDiTLoader"].__module__
    return sys.modules[loader.removesuffix("nodes.loader") + name]
