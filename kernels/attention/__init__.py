"""8-bit attention over runs of keys that were quantized apart."""
