"""Attention: the public function, its plan, its launches and its kernels."""
