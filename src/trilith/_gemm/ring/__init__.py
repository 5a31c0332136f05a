"""Hopper's own product kernel, in CUDA C++: what Triton cannot express is warps with different jobs."""
