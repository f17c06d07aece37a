"""The Qwen-Image-2.1 denoiser."""
