"""lerobot's own code, imported past the package __init__s, which want a whole robotics stack and Python 3.12."""

import functools
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch

_PACKAGES = ("", ".configs", ".processor", ".utils", ".policies", ".policies.common", ".policies.pi05", ".policies.rtc")


def _stand_in(name, **members):
    vars(sys.modules.setdefault(f"lerobot{name}", ModuleType(f"lerobot{name}"))).update(members)


def _register(name):
    def named(step):
        step.registry_name = name
        return step

    return named


@functools.cache
def _prepare():
    if not (found := importlib.util.find_spec("lerobot")):
        pytest.fail("lerobot is missing: see requirements-dev-alone.txt")
    for package in _PACKAGES:
        _stand_in(package, __path__=[str(Path(found.origin).parent.joinpath(*package.split(".")))])
    types = importlib.import_module("lerobot.configs.types")
    _stand_in(".configs", PreTrainedConfig=object, **{k: v for k, v in vars(types).items() if isinstance(v, type)})
    _stand_in(".utils.import_utils", _transformers_available=True, require_package=lambda *_, **__: None)
    _stand_in(".policies.pretrained", PreTrainedPolicy=torch.nn.Module, T=object)
    _stand_in(".policies.rtc.modeling_rtc", RTCProcessor=object)
    _stand_in(".policies.pi05.configuration_pi05", PI05Config=object, DEFAULT_IMAGE_SIZE=224)
    _stand_in(".processor.delta_action_processor", MapDeltaActionToRobotActionStep=0, MapTensorToDeltaActionDictStep=0)
    for name in (".processor", ".processor.pipeline"):
        _stand_in(
            name,
            ProcessorStep=type("ProcessorStep", (), {}),
            ProcessorStepRegistry=SimpleNamespace(register=_register),
            PolicyProcessorPipeline=tuple,
            __getattr__=_unused,
        )


def _unused(name):
    """For what a file imports and the tests never call."""
    if name.startswith("__"):
        raise AttributeError(name)
    return object


def import_lerobot(name):
    _prepare()
    return importlib.import_module(f"lerobot.{name}")


@functools.cache
def import_model():
    """This takes seconds, for transformers. Its masks have lost an argument since lerobot was released."""
    gemma = import_lerobot("policies.pi_gemma")
    make_mask = gemma.create_causal_mask
    gemma.create_causal_mask = lambda cache_position=None, **rest: make_mask(**rest)
    return import_lerobot("policies.pi05.modeling_pi05")
