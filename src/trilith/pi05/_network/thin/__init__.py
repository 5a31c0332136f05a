"""The expert's three kinds of product."""

from trilith.pi05._network.thin.functions import gated, partial_sums, rotated_queries

__all__ = ["gated", "partial_sums", "rotated_queries"]
