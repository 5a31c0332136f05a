"""lerobot's pi0.5 policy, with Trilith's network."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.pi05.modeling_pi05 import PI05Policy
from lerobot.policies.pretrained import PreTrainedPolicy
from torch import Tensor

from trilith._errors import ArgumentError, ArgumentTypeError
from trilith.pi05._checkpoint.lerobot import FIXED
from trilith.pi05._checkpoint.processors import ACTION
from trilith.pi05._checkpoint.settings import Settings
from trilith.pi05._chunking import NO_GUIDANCE, check_trained
from trilith.pi05._options import PathName
from trilith.pi05._policy import Policy
from trilith.pi05.lerobot._rows import Rows
from trilith.pi05.lerobot.configuration_trilith import TrilithPI05Config

_HUB_OPTIONS = ("revision", "cache_dir", "token", "force_download", "local_files_only")


class TrilithPI05Policy(PI05Policy):
    """For inference only. `select_action` and its queue are lerobot's own."""

    config_class = TrilithPI05Config

    def __init__(self, config: TrilithPI05Config, checkpoint: PathName | None = None, **_: Any) -> None:
        if not isinstance(config, TrilithPI05Config):
            raise ArgumentTypeError(
                f"config is a {type(config).__name__}, but a TrilithPI05Config is needed: import this plug-in first"
            )
        if checkpoint is None:
            raise ArgumentError("Trilith runs only a trained checkpoint: give --policy.path, or call from_pretrained")
        PreTrainedPolicy.__init__(self, config)  # lerobot's own policy would build its network
        config.validate_features()
        _check_supported(config)
        options = dataclasses.asdict(config.trilith)
        warms_up = options.pop("warm_up")
        policy = Policy.load(
            checkpoint,
            device=config.device,
            chunk=config.chunk_size,
            steps=config.num_inference_steps,
            max_delay=getattr(config, "rtc_training_max_delay", 0),
            action_size=config.output_features[ACTION].shape[0],
            **options,
        )
        self._rows = Rows(policy, list(config.image_features), config.trilith)
        self._loaded_with = _built_in(config)
        if warms_up:
            self._rows.policy.warm_up()
        self.reset()
        self.eval()

    @classmethod
    def from_pretrained(
        cls, pretrained_name_or_path: PathName, *, config: TrilithPI05Config | None = None, **options: Any
    ) -> Self:
        """From a folder or a name on the hub. Of lerobot's options, those that choose the hub's files count."""
        source = str(pretrained_name_or_path)  # lerobot makes a Path of a name too
        hub = {name: options[name] for name in _HUB_OPTIONS if options.get(name)}
        if hub and not Path(source).is_dir():
            from huggingface_hub import snapshot_download

            source = snapshot_download(source, **hub)
        if config is None:
            config = PreTrainedConfig.from_pretrained(source, cli_overrides=options.get("cli_overrides", []))
        return cls(config, source)

    def predict_action_chunk(
        self,
        batch: Mapping[str, Any],
        *,
        noise: Tensor | None = None,
        prev_chunk_left_over: Tensor | None = None,
        inference_delay: int | None = None,
        execution_horizon: int | None = None,
    ) -> Tensor:
        """Normalised actions, (batch, chunk, action size), for what the checkpoint's preprocessor returns.

        As in lerobot, the earlier chunk is normalised, and counts only if `rtc_config` is enabled.
        `execution_horizon` means nothing to the trained form.
        """
        for name, value in _built_in(self.config).items():
            if value != self._loaded_with[name]:
                raise ArgumentError(f"the config's {name} has changed since the network was built: load it again")
        left_over = prev_chunk_left_over if self._is_chunking else None
        if left_over is not None:
            self.init_rtc_processor()
        with torch.autocast(self._rows.policy.device.type, enabled=False):  # lerobot's use_amp turns it on
            return self._rows.actions_for(batch, noise, left_over, inference_delay)

    def init_rtc_processor(self) -> None:
        """Refuse a form of chunking that cannot be run. lerobot calls this before it connects the robot."""
        if not self._is_chunking:
            return
        if getattr(self.config.rtc_config, "mode", "guided") != "trained":
            raise ArgumentError(
                f"rtc_config is enabled, but {NO_GUIDANCE}. Give its mode as 'trained', "
                "which needs lerobot 0.7 and a checkpoint with rtc_training_max_delay"
            )
        check_trained("rtc_config's mode is 'trained'", self._rows.policy.max_delay)

    def chunk_inference_spec(self) -> Any:
        """What lerobot 0.7's server may offer to its clients."""
        spec = super().chunk_inference_spec()
        return dataclasses.replace(spec, modes=tuple(mode for mode in spec.modes if mode != "rtc_guided"))

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """The network stays where it was loaded, so any other device or type is refused."""
        probe = torch.empty(0, dtype=torch.float32, device=self._rows.policy.device)
        if probe.to(*args, **kwargs) is not probe:
            raise ArgumentError(
                f"the network is on {probe.device}, and cannot be moved or cast: "
                "load it with --policy.device and --policy.trilith.dtype"
            )
        return self

    def load_state_dict(self, *_: Any, **__: Any) -> NoReturn:
        """Refused. The module has no parameters, so a call that is not strict would do nothing."""
        raise ArgumentError("the weights cannot be replaced: call from_pretrained with the other checkpoint")

    def forward(self, *_: Any, **__: Any) -> NoReturn:
        """Refused, as are `get_optim_params` and saving."""
        raise ArgumentError("Trilith's pi0.5 has no gradients, and cannot be trained or saved: leave out the plug-in")

    get_optim_params = _save_pretrained = forward

    @property
    def _is_chunking(self) -> bool:
        return bool(self.config.rtc_config and self.config.rtc_config.enabled)


def _built_in(config: TrilithPI05Config) -> dict[str, Any]:
    """The settings that count only at loading. lerobot's own policy reads most of them at each call."""
    names = ("chunk_size", "num_inference_steps", "rtc_training_max_delay", *FIXED)
    values = {name: getattr(config, name, None) for name in names}
    return values | {"image_features": list(config.image_features), "trilith": dataclasses.asdict(config.trilith)}


def _check_supported(config: TrilithPI05Config) -> None:
    """The command line may have changed what the checkpoint's file says."""
    values = {name: getattr(config, name, None) for name in FIXED}
    settings = Settings("the policy's config", values | {"image_resolution": list(config.image_resolution)})
    for name, value in FIXED.items():
        settings.among(name, value)
