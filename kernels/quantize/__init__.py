"""Normalize, modulate, rotate and quantize activations in one pass."""

INT4_PEAK = 7.5  # what a group's largest value is scaled to. Clipping it to 7 costs less than coarser steps would
