"""Building and launching kernels, and the CUDA headers that they share. None of it needs a C compiler."""
