"""What the one-launch kernels share. The CUDA headers here hold the code; these are their sizes."""

WARP = 32
"""Threads in a warp."""

BLOCK = 16
"""Side of the square that one warp holds in registers."""

TILE = 64
"""Side of the square that one thread block of a tile graph works on."""

COUNTER_INTS = 32
"""32-bit integers from one progress counter to the next: a cache line."""

RING_BYTES = 3 * 16384
"""Shared memory through which the operands of a tile's update flow."""
