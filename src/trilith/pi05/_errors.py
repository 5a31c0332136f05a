"""The policy's own exception."""

from trilith._runtime.errors import ArgumentError


class CheckpointError(ArgumentError):
    """Weights, or a file that goes with them, are missing or damaged, or ask for something that Trilith does not do."""
