"""The expert's attention for a short chunk on Hopper, in one launch."""

from trilith.pi05._network.decoding.build import build

__all__ = ["build"]
