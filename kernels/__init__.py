"""Tensors in, tensors out. Each operation is a Triton `kernel.py` beside a torch `twin.py` of the same signature."""

__all__: list[str] = []
