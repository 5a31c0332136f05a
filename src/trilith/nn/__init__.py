"""Fused transformer operators, for inference. Arithmetic is float32, whatever the tensors' types."""

from trilith.nn._activations import geglu, gelu, quantize_fp8, silu
from trilith.nn._attention.function import attention
from trilith.nn._norms import add_rms_norm_, layer_norm, rms_norm
from trilith.nn._patches import patchify
from trilith.nn._rope import rope_cache
from trilith.nn._updates import add_, add_positions_, euler_step_

__all__ = [
    "add_",
    "add_positions_",
    "add_rms_norm_",
    "attention",
    "euler_step_",
    "geglu",
    "gelu",
    "layer_norm",
    "patchify",
    "quantize_fp8",
    "rms_norm",
    "rope_cache",
    "silu",
]
