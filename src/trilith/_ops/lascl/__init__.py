"""Scaling of whole matrices into the middle of their type's range."""
