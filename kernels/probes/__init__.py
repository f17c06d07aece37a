"""The self-check's questions for each kind of kernel, whose answers were worked out by hand."""
