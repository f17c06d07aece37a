"""Normalize, modulate, rotate and quantize activations in one pass."""

STEP_OVER_RMS = 0.34  # of 16 even levels on Gaussian values, the step that errs least. It clips the largest
# An INT4 group's step is at least this times its row's width and RMS. By Cauchy and Schwarz, the GEMM's sums then stay
# under 2^22 steps, for a weight whose rows have an RMS of at most 14 of its own steps.
LEAST_STEP = 2.0**-18
ROW_PEAK = 1536.0  # what NVFP4 brings a row's peak to. A block's scale for the level 4 then still fits e4m3
