"""This model on random weights, on our kernels and on ComfyUI's: for `quickdit doctor --bench` and `bench/`."""
