"""Our engine for Qwen-Image-2.1, behind ComfyUI's interfaces."""
