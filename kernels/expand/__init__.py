"""4-bit weights to INT8, anew for each product: a pass over the weight costs little beside thousands of rows."""
