"""How a weight is stored, and how activations are prepared to meet it."""
