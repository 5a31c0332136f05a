"""The config that takes the place of lerobot's own for the type "pi05"."""

from dataclasses import dataclass, field

from lerobot.configs import PreTrainedConfig
from lerobot.policies.pi05.configuration_pi05 import PI05Config


@dataclass
class TrilithOptions:
    """Whether to `warm_up`, and those of `Policy.load`'s options that lerobot's config and steps leave open."""

    warm_up: bool = True
    dtype: str = "bf16"
    calibration: str | None = None
    on_saturation: str | None = None
    tokenizer: str | None = None
    base_model: str | None = None
    cameras: list[str] | None = None
    pad_state: bool | None = None
    image_padding: float | None = None
    round_frequencies: bool | None = None
    allow: list[str] | None = None


@dataclass
class TrilithPI05Config(PI05Config):
    """lerobot's settings, and Trilith's under `trilith`."""

    trilith: TrilithOptions = field(default_factory=TrilithOptions)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.use_peft = False  # so that lerobot hands over an adapter's own folder, which Trilith merges


# A checkpoint's type chooses the policy, and no argument overrides it. So a new type would need edited checkpoints.
PreTrainedConfig.get_known_choices()["pi05"] = TrilithPI05Config
