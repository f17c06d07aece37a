"""Normalize, modulate, rotate and quantize activations in one pass."""
