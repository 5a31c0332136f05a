"""Optional dependencies."""

import importlib.util

from trilith._runtime.errors import MissingExtraError


def require_extra(extra: str, *modules: str) -> None:
    """Raise if any of these modules, which that extra installs, is missing."""
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise MissingExtraError(f"this needs {module}: in Trilith's folder, run pip install '.[{extra}]'")
