"""ComfyUI's own module, with our kernels under its layers."""
