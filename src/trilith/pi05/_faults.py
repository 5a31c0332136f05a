"""What may be wrong with an input although the network could run on it."""

from collections.abc import Collection

from trilith._errors import ArgumentError

FAULTS = ("far_state", "far_prefix", "long_prompt", "empty_prompt", "aspect_ratio", "blank_images")


class Faults:
    """Each is an error, unless the caller has allowed it by name. It is then noted for the reply."""

    def __init__(self, allowed: Collection[str] | None) -> None:
        self._allowed = allowed or ()
        self.found: list[str] = []

    def report(self, name: str, message: str) -> None:
        """`name` is one of `FAULTS`."""
        if name not in self._allowed:
            raise ArgumentError(f"{message}. If that is meant, put {name!r} in allow")
        if name not in self.found:
            self.found.append(name)
