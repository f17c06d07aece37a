"""8-bit attention over segments of keys that were quantized apart."""
