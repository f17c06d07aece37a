"""The workflows that ComfyUI lists as templates. `source` writes them."""
