"""The public face of pi0.5."""

import copy
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Never, Self

import numpy as np
import torch
from torch import Tensor

from trilith._errors import ArgumentError, ArgumentTypeError, require_extra
from trilith._jit.device import Device
from trilith.pi05._checkpoint import read_checkpoint
from trilith.pi05._checkpoint.description import Description
from trilith.pi05._chunking import LEFT_OVER, held_in
from trilith.pi05._errors import NonFiniteActionsError
from trilith.pi05._faults import Faults
from trilith.pi05._layout import MAX_VIEWS, STEPS
from trilith.pi05._network import CalibrationReport
from trilith.pi05._options import Options, PathName, chosen, device_for, is_path
from trilith.pi05._prompt import MAX_TOKENS
from trilith.pi05._robots import Observation, Rig
from trilith.pi05._sampler import Sampler
from trilith.pi05._statistics import Floats
from trilith.pi05._tensors import Inputs, Limits
from trilith.pi05._translator import Request, Translator
from trilith.pi05._weights import read_weights


class Policy:
    """pi0.5, made by `load` or `from_state_dict`. Threads may share one: their calls take turns."""

    def __init__(self, *args: Never, **kwargs: Never) -> None:
        raise ArgumentTypeError("a Policy is made by Policy.load or Policy.from_state_dict")

    def _build(
        self,
        state_dict: Mapping[str, Tensor],
        description: Description,
        dtype: str,
        device: torch.device,
        options: Options,
    ) -> Self:
        longest = description.chunk - 1
        description = description._replace(max_delay=chosen(options.max_delay, min(description.max_delay, longest)))
        if description.max_delay > longest:
            raise ArgumentError(
                f"max_delay is {options.max_delay}, but it must be less than chunk, {description.chunk}"
            )
        weights, translator = read_weights(state_dict), description.translator
        vocabulary = len(weights.prefix.embedding)
        if translator:
            translator.tokenizer.check_fits(vocabulary)
        self._translator, self._reset_pose = translator, description.reset_pose
        self._allowed, self._rig = tuple(options.allow or ()), Rig()
        max_tokens = translator.wording.max_tokens if translator else MAX_TOKENS
        self._limits = Limits(description.chunk, vocabulary, max_tokens, description.max_delay)
        self._lock = threading.Lock()
        self._sampler = Sampler(weights, description, dtype, device, options)
        return self

    @classmethod
    def load(
        cls,
        folder_or_hub_name: PathName,
        *,
        dtype: str = "bf16",
        device: Device = None,
        openpi_config: str | None = None,
        tokenizer: PathName | None = None,
        norm_stats: PathName | Mapping[str, Any] | None = None,
        state_in_prompt: bool | None = None,
        cameras: Sequence[str] | None = None,
        steps: int | None = None,
        calibration: PathName | None = None,
        on_saturation: str | None = None,
        robot: str | None = None,
        state_keys: Sequence[str] | None = None,
        action_size: int | None = None,
        relative_actions: Sequence[int] | None = None,
        convert_aloha: bool | None = None,
        chunk: int | None = None,
        max_delay: int | None = None,
        pad_state: bool | None = None,
        image_padding: float | None = None,
        round_frequencies: bool | None = None,
        base_model: PathName | None = None,
        lora_merged: bool | None = None,
        lora_scales: Sequence[float] | None = None,
        default_prompt: str | None = None,
        reset_pose: Sequence[float] | None = None,
        allow: Sequence[str] | None = None,
    ) -> Self:
        """Read a lerobot or openpi checkpoint. An option that is None follows the checkpoint's files.

        Args:
            folder_or_hub_name: A folder, or a name such as "lerobot/pi05_libero_finetuned".
            dtype: "bf16", "fp16" or "fp8"; on the CPU also "fp32".
            device: By default the current GPU, or the CPU if there is none.
            openpi_config: The name of openpi's training config, such as "pi05_droid", for the options that it implies.
            tokenizer: PaliGemma's tokenizer.model or tokenizer.json: a file, a folder or a hub name.
            norm_stats: Statistics in place of the checkpoint's: a JSON file of either format, or its content.
            state_in_prompt: Whether the state is written into the prompt.
            cameras: The observation's keys for the images, in the order of training.
            steps: The number of denoising steps.
            calibration: For "fp8", a file from `save_calibration`.
            on_saturation: If FP8 saturates, "bf16" answers that call in BF16, and "raise" saves its memory.
            robot: "libero", "droid" or "aloha": the keys and sizes of openpi's client for it.
            state_keys: The observation's keys whose numbers, joined, are the state.
            action_size: How many columns of actions the robot takes.
            relative_actions: The columns of the actions to which the state is added.
            convert_aloha: Whether ALOHA's joint signs and grippers are converted: openpi's adapt_to_pi.
            chunk: The number of actions that one call gives.
            max_delay: For real-time chunking, the longest prefix of actions that training held fixed.
            pad_state: Whether the state in the prompt is filled up with zeros, as lerobot 0.4 did.
            image_padding: The value around a frame that is not square: -1, black; lerobot 0.4 had -3.
            round_frequencies: Whether RoPE's frequencies are rounded to BF16, as training in BF16 PyTorch does.
            base_model: For a PEFT adapter, the folder or hub name of its base, in place of the one that it records.
            lora_merged: That the adapters of an openpi LoRA fine-tune were merged before it was converted.
            lora_scales: For JAX's adapters, alpha / rank of attention in PaliGemma and in the action expert.
            default_prompt: For observations that have none.
            reset_pose: For `metadata`: the joint angles to which openpi's ALOHA client resets each arm.
            allow: Faults that are only reported, where they would be errors: "far_state", "far_prefix",
                "long_prompt", "empty_prompt", "aspect_ratio" or "blank_images".

        Raises:
            CheckpointError: A file is missing, damaged or not supported, or the files leave options open.
        """
        options = Options.among(locals())
        require_extra("pi05", "safetensors", "sentencepiece")
        target = device_for(dtype, device, calibration)
        state_dict, description = read_checkpoint(folder_or_hub_name, options)
        return cls.__new__(cls)._build(state_dict, description, dtype, target, options)

    @classmethod
    def from_state_dict(
        cls,
        weights: Mapping[str, Tensor],
        *,
        chunk: int,
        dtype: str = "bf16",
        device: Device = None,
        steps: int = STEPS,
        max_delay: int = 0,
        round_frequencies: bool = False,
        calibration: PathName | None = None,
        on_saturation: str | None = None,
        allow: Sequence[str] | None = None,
    ) -> Self:
        """The network alone, for `sample`. The options are those of `load`.

        `weights` has the tensors of a checkpoint's model.safetensors, by name. All sizes but `chunk`, the number of
        actions that one call gives, come from their shapes.
        """
        options = Options.among(locals())
        if options.chunk is None:
            raise ArgumentError("chunk is None, but a number is needed: the weights do not say it")
        if not isinstance(weights, Mapping):
            raise ArgumentTypeError(f"weights is a {type(weights).__name__}, but a state dict is needed")
        description = Description(chunk, chosen(steps, STEPS), bool(round_frequencies), translator=None)
        return cls.__new__(cls)._build(weights, description, dtype, device_for(dtype, device, calibration), options)

    @property
    def chunk(self) -> int:
        """The number of actions that one call gives."""
        return self._limits.chunk

    @property
    def max_delay(self) -> int:
        """The most actions of an earlier chunk that a call may hold fixed. With 0 there is no real-time chunking."""
        return self._limits.max_delay

    @property
    def device(self) -> torch.device:
        """Where the network runs."""
        return self._sampler.device

    @property
    def dtype(self) -> str:
        """The type that it runs in, as `load` takes it."""
        return self._sampler.dtype

    @property
    def metadata(self) -> dict[str, Any]:
        """What a server first tells its client: "model", "chunk", "dtype", and any "reset_pose" or "max_delay"."""
        pose = {"reset_pose": list(map(float, self._reset_pose))} if self._reset_pose else {}
        delay = {"max_delay": self.max_delay} if self.max_delay else {}
        return {"model": "pi05", "chunk": self.chunk, "dtype": self.dtype, **pose, **delay}

    def fork(self) -> Self:
        """A policy for another robot, which may have other optional cameras. The two share their network."""
        forked = copy.copy(self)
        forked._rig = Rig()
        return forked

    def infer(self, observation: Observation, *, noise: Any = None) -> dict[str, Any]:
        """The next actions for a robot.

        Args:
            observation: Images, state and "prompt", under the robot's keys: LIBERO's are "observation/image",
                "observation/wrist_image" and "observation/state". Images are RGB of any size, with channels first or
                last, as uint8 or as floats from 0 to 1. It is left unchanged. For real-time chunking it also has
                "prev_chunk_left_over", the last reply's actions from the one that is due now, and "inference_delay",
                the number of them that the robot carries out while it waits. The new actions begin with those.
            noise: (chunk, 32), from which the actions are made. By default the observation's, or `torch.randn`'s.

        Returns:
            "actions", a float32 NumPy array of (chunk, action size) in the robot's units; the "dtype" that they were
            computed in; the allowed "faults" that the observation had; and "policy_timing".
        """
        translator, faults = self._needed_translator(), Faults(self._allowed)
        with self._lock:
            request = translator.request_for(observation, self.device, faults)
            start = self._limits.noise_from(noise, observation.get("noise"))
            inputs, held = self._with_prefix(observation, request, start, faults)
            self._rig.check(request.optional_cameras)
            began = time.perf_counter()
            sampled = self._sampler(inputs)
            seconds = time.perf_counter() - began
        actions = translator.actions_for(request, sampled.on_host)
        if held is not None:
            actions[: len(held)] = held  # without the rounding of the way there and back
        if not np.isfinite(actions).all():
            raise NonFiniteActionsError("the actions overflow float32 in the robot's units")
        timing = {"infer_ms": seconds * 1e3}
        return {"actions": actions, "dtype": sampled.dtype, "faults": faults.found, "policy_timing": timing}

    def sample(self, images: Tensor, tokens: Tensor, noise: Tensor, action_prefix: Tensor | None = None) -> Tensor:
        """The network alone. It waits for the result, to check it.

        Args:
            images: (views, 3, 224, 224), from -1 to 1.
            tokens: (T,) ids, without padding.
            noise: (chunk, 32).
            action_prefix: (delay, up to 32) normalised actions, with which the result begins.

        Returns:
            Normalised actions: a new float32 tensor of (chunk, 32) on the policy's device.
        """
        with self._lock:
            return self._sampler(self._limits.checked(images, tokens, noise, action_prefix)).on_device

    def warm_up(self) -> None:
        """Compile and capture for every prompt length and number of views, so that no later call waits for that."""
        with self._lock:
            counts = self._translator.view_counts() if self._translator else set(range(1, MAX_VIEWS + 1))
            self._sampler.warm_up(counts, self._limits.max_tokens)

    def calibrate(self, samples: Iterable[Observation | tuple[Tensor, ...]]) -> CalibrationReport | None:
        """Measure FP8's scales, which it needs before its first call. In other types this does nothing.

        Give 8 to 32 varied observations from the real robot, or tuples of `sample`'s arguments.
        It returns FP8's error against BF16 on them, and the products that stay in BF16.
        """
        if isinstance(samples, Mapping):
            raise ArgumentTypeError("samples is one mapping, but a list of observations is needed")
        if self._sampler.calibrator is None:
            return None
        given = list(samples)  # outside the lock: they may come from a robot that this policy drives
        if not given:
            raise ArgumentError("samples is empty, but at least one is needed")
        with self._lock:
            faults, generator = Faults(self._allowed), torch.Generator().manual_seed(0)  # the scales then repeat
            inputs = [self._inputs_of(number, sample, faults, generator) for number, sample in enumerate(given)]
            return self._sampler.calibrator.measure(self._sampler.network, inputs, faults)

    def save_calibration(self, path: PathName) -> None:
        """Write FP8's scales, for the `calibration` of a policy with the same weights and options."""
        if self._sampler.calibrator is None:
            raise ArgumentError(f"dtype is {self.dtype!r}, but only 'fp8' has a calibration")
        if not is_path(path):
            raise ArgumentTypeError(f"path is {path!r}, but a file's name is needed")
        self._sampler.calibrator.save(path)

    def _inputs_of(self, number: int, sample: Any, faults: Faults, generator: torch.Generator) -> Inputs:
        if isinstance(sample, tuple | list) and len(sample) in (3, 4):
            return self._limits.checked(*sample)
        if not isinstance(sample, Mapping):
            kind = type(sample).__name__
            raise ArgumentTypeError(f"a sample is a {kind}, but an observation or (images, tokens, noise) is needed")
        try:
            request = self._needed_translator().request_for(sample, self.device, faults)
            return self._with_prefix(sample, request, self._limits.drawn_noise(generator), faults)[0]
        except ArgumentError as error:
            raise type(error)(f"sample {number}: {error}") from error

    def _with_prefix(
        self, observation: Observation, request: Request, noise: Tensor, faults: Faults
    ) -> tuple[Inputs, Floats | None]:
        """The network's inputs, and the actions that they hold fixed, in the robot's units."""
        inputs = request.images, request.tokens, noise
        if (held := held_in(observation, request.action_size, self.max_delay)) is None:
            return inputs, None
        normalised = self._needed_translator().normalised(held, request.state, faults)
        return (*inputs, self._limits.checked_prefix(LEFT_OVER, normalised)), held

    def _needed_translator(self) -> Translator:
        if self._translator is None:
            raise ArgumentError("a policy from a state dict has no tokenizer or statistics: use sample, or Policy.load")
        return self._translator
