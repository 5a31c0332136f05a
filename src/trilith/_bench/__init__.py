"""Trilith beside its rivals, in speed and accuracy."""
