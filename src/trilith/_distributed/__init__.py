"""One matrix across the ranks of a DTensor's mesh, in block-cyclic panels, over `blas` and `torch.distributed`."""
