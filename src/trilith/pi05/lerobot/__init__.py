"""A lerobot plug-in. Once it is imported, lerobot runs every pi0.5 checkpoint through Trilith.

Its scripts import it if they are given --discover_packages_path=trilith.pi05.lerobot. lerobot finds a policy by the
names of its modules and classes, so those follow its pattern.
"""

import importlib.util
import sys

from trilith._errors import MissingExtraError

if "lerobot" not in sys.modules and importlib.util.find_spec("lerobot") is None:
    raise MissingExtraError("this needs lerobot 0.6.1 or later: run pip install 'lerobot[pi]'")

from trilith.pi05.lerobot.configuration_trilith import TrilithOptions, TrilithPI05Config
from trilith.pi05.lerobot.modeling_trilith import TrilithPI05Policy

__all__ = ["TrilithOptions", "TrilithPI05Config", "TrilithPI05Policy"]
