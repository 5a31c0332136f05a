"""lerobot's own pi0.5 policy, with its configs, factory, parser and pipelines, on Python 3.11 and without robots.

`lerobot_parts` stands in for those, so the two cannot be loaded at once. The modules are put back afterwards.
"""

import contextlib
import importlib
import importlib.util
import inspect
import re
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import SimpleNamespace
from unittest import mock

import torch

from support import checkpoints, oracle
from support.checkpoints import CAMERAS, STATE
from trilith.pi05._random import TINY

CHUNK, MAX_DELAY, STEPS = 6, 3, 3
ACTION_NAMES = [*"abcdef", "gripper"]

_OURS = re.compile(r"(trilith\.pi05\.)?lerobot(\.|$)")
_UNUSED = re.compile(
    r"(einops|termcolor|torchvision|lerobot\.(datasets|envs|teleoperators|transforms|configs\.train))(\.|$)"
    r"|lerobot\.policies\.(?!pi05|rtc|common)\w+\."
)
_NAMES = {
    "configs": "FeatureType PolicyFeature PreTrainedConfig",
    "configs.parser": "wrap get_cli_overrides get_path_arg",
    "policies.factory": "get_policy_class make_policy make_pre_post_processors",
    "policies.pi05": "PI05Config PI05Policy make_pi05_pre_post_processors modeling_pi05",
    "policies.rtc": "RTCConfig reanchor_relative_rtc_prefix",
}


class _Importer(SourceFileLoader):
    @classmethod
    def find_spec(cls, name, path=None, _=None):
        if _UNUSED.match(name) and (name.startswith("lerobot") or not PathFinder.find_spec(name.partition(".")[0])):
            return ModuleSpec(name, _Unused(), is_package=True)
        if name.partition(".")[0] == "lerobot" and (spec := PathFinder.find_spec(name, path)) and spec.origin:
            spec.loader = cls(name, spec.origin)
            return spec
        return None

    def get_code(self, name):
        if name == "lerobot.policies":  # it imports every other policy
            return compile("from .pretrained import PreTrainedPolicy", self.path, "exec")
        source = self.get_source(name)
        return compile(source if sys.version_info >= (3, 12) else _for_python_3_11(source), self.path, "exec")


class _Unused:
    def create_module(self, spec):
        return None

    def exec_module(self, module):
        def member(name):
            if name.startswith("__"):
                raise AttributeError(name)
            return type(name, (), {})

        module.__getattr__ = member


def _for_python_3_11(source):
    """Type parameters are the only newer syntax. Line numbers stay."""
    declared = re.compile(r"^( *)(class|def) (\w+)\[(.*?)\]\(", re.MULTILINE)
    names = {each.split(":")[0].strip() for found in declared.finditer(source) for each in found[4].split(",")}

    def plain(found):
        generic = ", ".join(each.split(":")[0] for each in found[4].split(","))
        return f"{found[1]}{found[2]} {found[3]}(" + (f"Generic[{generic}], " if found[2] == "class" else "")

    variables = "".join(f"; {name} = TypeVar({name!r})" for name in sorted(names))
    first_import = re.compile(r"^((?:import|from) (?!__future__)[^(#\n]*)$", re.MULTILINE)
    source = declared.sub(plain, source)
    return first_import.sub(rf"\1; from typing import Generic, TypeVar{variables}", source, 1) if names else source


@contextlib.contextmanager
def imported():
    """Gives the names that the tests use."""
    from transformers.models.gemma import modeling_gemma  # noqa: F401  # first, so that it sees what is really there
    from transformers.models.paligemma import modeling_paligemma  # noqa: F401

    def take_out():
        names = [name for name, module in sys.modules.items() if _OURS.match(name) or _is_unused(module)]
        return {name: sys.modules.pop(name) for name in names}

    earlier = take_out()
    try:
        with mock.patch.object(sys, "meta_path", [_Importer, *sys.meta_path]):
            found = {module: importlib.import_module(f"lerobot.{module}") for module in _NAMES}
            _mend_masks(importlib.import_module("lerobot.policies.pi_gemma"))
            names = {name: getattr(found[module], name) for module in _NAMES for name in _NAMES[module].split()}
            yield SimpleNamespace(**names, has_trained_form=hasattr(names["RTCConfig"], "mode"))
    finally:
        take_out()
        sys.modules.update(earlier)


def _is_unused(module):
    return isinstance(inspect.getattr_static(module, "__loader__", None), _Unused)


def _mend_masks(gemma):
    make_mask = gemma.create_causal_mask
    if "cache_position" not in inspect.signature(make_mask).parameters:
        gemma.create_causal_mask = lambda cache_position=None, **rest: make_mask(**rest)


def save_policy(lerobot, folder):
    """A small policy with random weights and relative actions, which lerobot itself saves with its pipelines."""
    kinds, feature = lerobot.FeatureType, lerobot.PolicyFeature
    shapes = dict(zip(CAMERAS, [(3, 256, 256), (3, 120, 160)], strict=True))
    config = lerobot.PI05Config(
        input_features={key: feature(kinds.VISUAL, shape) for key, shape in shapes.items()}
        | {STATE: feature(kinds.STATE, (8,))},
        output_features={"action": feature(kinds.ACTION, (7,))},
        chunk_size=CHUNK,
        n_action_steps=2,
        num_inference_steps=STEPS,
        use_relative_actions=True,
        action_feature_names=ACTION_NAMES,
        device="cpu",
    )
    config.rtc_training_max_delay = MAX_DELAY  # which 0.6.1 neither reads nor saves
    with mock.patch.dict(vars(lerobot.modeling_pi05), oracle.smaller(lerobot.modeling_pi05, TINY)):
        policy = oracle.with_random_weights(lerobot.PI05Policy(config).eval())
    policy.save_pretrained(folder)
    statistics = {
        key: {name: torch.tensor(values) for name, values in checkpoints.statistics(size).items()}
        for key, size in ((STATE, 8), ("action", 7))
    }
    tokenizer = checkpoints.save_hugging_face_tokenizer(folder)
    with mock.patch("transformers.AutoTokenizer.from_pretrained", return_value=tokenizer):
        steps = lerobot.make_pi05_pre_post_processors(config, statistics)
    for pipeline in steps:
        pipeline.save_pretrained(folder)
    return SimpleNamespace(folder=folder, policy=policy, before=steps[0], after=steps[1], tokenizer=tokenizer)


def trained_form(lerobot):
    config = lerobot.RTCConfig()
    config.mode = "trained"
    return config


def chunk_after(lerobot, policy, batch, noise, left_over, delay):
    """lerobot's trained form of chunking. 0.6.1 has none, so there its own layers are run at both times."""
    if not lerobot.has_trained_form:
        return _at_both_times(policy, batch, noise, left_over[..., :delay, :])
    with mock.patch.object(policy.config, "rtc_config", trained_form(lerobot)):
        policy.init_rtc_processor()
        return policy.predict_action_chunk(batch, noise=noise, prev_chunk_left_over=left_over, inference_delay=delay)


@torch.no_grad()
def _at_both_times(policy, batch, noise, held):
    model, start, (delay, size) = policy.model, noise.clone(), held.shape[-2:]
    start[:, :delay] = torch.nn.functional.pad(held, (0, 32 - size))
    is_held = torch.arange(CHUNK)[:, None] < delay
    at_the_end = model.embed_suffix(start, torch.zeros(len(start)))[-1]

    def by_row(norm, inputs, usual):
        pairs = zip(norm.forward(inputs[0], at_the_end), usual, strict=True)
        return tuple(torch.where(is_held, *pair) for pair in pairs)

    with contextlib.ExitStack() as hooks:
        for norm in (part for part in model.modules() if getattr(part, "cond_dim", None)):
            hooks.enter_context(norm.register_forward_hook(by_row))
        hooks.enter_context(model.action_out_proj.register_forward_hook(lambda _, __, velocity: velocity * ~is_held))
        return policy.predict_action_chunk(batch, noise=start)
