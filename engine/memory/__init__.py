"""What is in VRAM, what waits in RAM, and how it gets across."""
