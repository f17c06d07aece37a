"""FP8 e4m3 values under power-of-two scales: one for 32 values (MXFP8), or folded into one a row."""
