"""The three stacks in a row."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from trilith._jit import launcher
from trilith._jit.device import gpu_index
from trilith._rounding import round_up
from trilith._tensor.dtypes import check_device_supports
from trilith.pi05._layout import TOKENS_PER_VIEW
from trilith.pi05._network.expert import ExpertStack
from trilith.pi05._network.frame import Frame
from trilith.pi05._network.gemma import Cache, in_halves, rotation_table
from trilith.pi05._network.prefix import PrefixStack
from trilith.pi05._network.projection import Storage
from trilith.pi05._network.replay import Graphs, Kind
from trilith.pi05._network.saturation import FP8
from trilith.pi05._network.scales import Scales
from trilith.pi05._network.vision import VisionStack
from trilith.pi05._tensors import Inputs
from trilith.pi05._weights import Weights

BUCKET = 32
"""Prompts whose lengths round up to the same multiple of this share a graph."""

_TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}

_Result = TypeVar("_Result")


class Trace(NamedTuple):
    """What each stage made. The actions alone hide most faults."""

    image_tokens: Tensor
    keys: Tensor
    """(layers, prefix length, head size), rotated, and in the checkpoint's order."""
    values: Tensor
    velocities: Tensor
    actions: Tensor


class CalibrationReport(NamedTuple):
    """What FP8 costs with the new scales."""

    error: float
    """Of the normalised actions against BF16's, relative and in the Frobenius norm, on the worst sample."""
    bf16_products: tuple[str, ...]
    """Those that stay in BF16 for their inputs' outliers, such as "prefix.16.down"."""


class _Stages(NamedTuple):
    image_tokens: Tensor
    cache: Tensor
    """The actions' rows come first: attention does not mind the order, and no row then depends on the prompt."""
    velocities: list[Tensor]
    actions: Tensor


class _Stacks(NamedTuple):
    vision: VisionStack
    prefix: PrefixStack
    expert: ExpertStack

    def run(self, frame: Frame, actions: Tensor) -> _Stages:
        image_tokens = self.image_tokens(frame)
        cache = self.cache(frame, image_tokens)
        return _Stages(image_tokens, cache, self.denoise(frame, cache, actions), actions)

    def image_tokens(self, frame: Frame) -> Tensor:
        tokens = frame.images.new_empty(frame.image_rows, self.prefix.width)
        self.vision(frame.images, tokens)
        return tokens

    def cache(self, frame: Frame, image_tokens: Tensor) -> Tensor:
        x = image_tokens.new_empty(frame.rows, self.prefix.width)
        cache = x.new_empty(len(self.prefix.products), 2, frame.chunk + frame.rows, self.prefix.head_size)
        x[: frame.image_rows] = image_tokens
        tokens, table = frame.padded_prefix()
        self.prefix.embed(tokens, x[frame.image_rows :])
        self.prefix(x, table, [Cache(keys, values, frame.length) for keys, values in cache[:, :, frame.chunk :]])
        return cache

    def denoise(self, frame: Frame, cache: Tensor, actions: Tensor) -> list[Tensor]:
        with_actions = frame.length + frame.chunk
        table = frame.action_table()  # PyTorch's kernels never use PDL, so the expert finds the caches finished
        caches = [Cache(keys, values, with_actions, frame.chunk) for keys, values in cache]
        return self.expert(actions, table, caches, frame.is_held)


def _run(stacks: _Stacks, scales: Scales, is_widened: bool, frame: Frame) -> _Stages:
    """Not a method of the network, which its own graphs would then keep alive."""
    actions = frame.noise.clone()
    with scales.widened() if is_widened else scales.ledger.watching(actions):
        return stacks.run(frame, actions)


class Network:
    """One thread at a time may use it, on any stream."""

    @torch.no_grad()
    def __init__(
        self,
        weights: Weights,
        *,
        chunk: int,
        steps: int,
        dtype: str,
        device: torch.device,
        round_frequencies: bool,
        offloads: bool = False,
        holds_actions: bool = False,
    ) -> None:
        if device.type == "cuda":
            device = torch.device("cuda", gpu_index(device))
            check_device_supports(launcher.current.describe(device.index), [FP8 if dtype == "fp8" else _TYPES[dtype]])
        self._storage = storage = Storage(device, _TYPES[dtype], has_fp8=dtype == "fp8", offloads=offloads)
        self._chunk, self._round_frequencies = chunk, round_frequencies
        self._stacks = _Stacks(
            VisionStack(weights.vision, storage),
            PrefixStack(weights.prefix, storage),
            ExpertStack(weights.expert, steps, storage, holds_actions),
        )
        products = {name: stack.products for name, stack in self._stacks._asdict().items()}
        self._scales = Scales(products if storage.has_fp8 else {}, device)
        self._graphs: Graphs[_Stages] | None = Graphs(device) if device.type == "cuda" else None

    def sample(
        self, images: Tensor, tokens: Tensor, noise: Tensor, held: Tensor | None = None, *, is_widened: bool = False
    ) -> Tensor:
        """Normalised actions, from (views, height, width, 3) in uint8 or in [-1, 1], token ids and noise.

        If FP8 saturates, the first is NaN. With `is_widened`, an FP8 network gives a BF16 network's actions.
        They begin with `held`, which needs a network that `holds_actions`.
        """
        return self._infer(images, tokens, noise, held, lambda stages: stages.actions.clone(), is_widened)

    def trace(self, images: Tensor, tokens: Tensor, noise: Tensor, held: Tensor | None = None) -> Trace:
        """The same run as `sample`'s."""
        length = len(images) * TOKENS_PER_VIEW + len(tokens)

        def read(stages: _Stages) -> Trace:
            keys, values = stages.cache.narrow(2, self._chunk, length).clone().unbind(1)
            velocities = torch.stack(stages.velocities)
            return Trace(stages.image_tokens.clone(), in_halves(keys), values, velocities, stages.actions.clone())

        return self._infer(images, tokens, noise, held, read, is_widened=False)

    def stage(self, stack: str, images: Tensor, tokens: Tensor, noise: Tensor) -> Callable[[], Tensor]:
        """A call that runs one stack alone, on what those before it made of these inputs, so that it can be timed.

        "vision" gives the image tokens, "prefix" the last layer's values, and "expert" the actions.
        """
        stacks, frame = self._stacks, self._filled_frame((images, tokens, noise))
        made = _run(stacks, self._scales, False, frame)
        length = frame.image_rows + len(tokens)

        def run() -> Tensor:
            actions = frame.noise.clone()
            with self._scales.ledger.watching(actions):
                if stack == "vision":
                    return stacks.image_tokens(frame)
                if stack == "prefix":
                    return stacks.cache(frame, made.image_tokens)[-1, 1].narrow(0, frame.chunk, length)
                stacks.denoise(frame, made.cache, actions)
                return actions

        return run

    def prepare(self, views: int, tokens: int, *, is_widened: bool = False, holds_actions: bool = False) -> Kind:
        """Compile and capture now what `sample` would at its first call of this size."""
        self._scales.require()
        kind = Kind(views, round_up(tokens, BUCKET), is_widened, holds_actions)
        if self._graphs and kind not in self._graphs:
            self._graphs.capture(kind, self._frame, partial(_run, self._stacks, self._scales, is_widened))
        return kind

    @property
    def calibration(self) -> dict[str, Tensor] | None:
        """The extent of each FP8 product's input, by the product's name."""
        return self._scales.extents

    @calibration.setter
    def calibration(self, extents: Mapping[str, Tensor]) -> None:
        self._drop_graphs()
        self._scales.set(extents)

    @torch.no_grad()
    def calibrate(self, samples: Sequence[Inputs]) -> CalibrationReport:
        """Measure in BF16 runs, and then compare FP8's actions with theirs."""
        self._drop_graphs()
        with self._scales.measuring():
            wide = torch.stack([self._run_once(sample).actions for sample in samples])
        narrow = torch.stack([self._run_once(sample).actions for sample in samples])
        errors = (narrow - wide).norm(dim=(1, 2)) / wide.norm(dim=(1, 2))
        return CalibrationReport(errors.nan_to_num(torch.inf).max().item(), self._scales.left_in_16_bits())

    def _drop_graphs(self) -> None:
        if self._graphs:
            self._graphs.clear()

    @torch.no_grad()
    def _infer(
        self,
        images: Tensor,
        tokens: Tensor,
        noise: Tensor,
        held: Tensor | None,
        read: Callable[[_Stages], _Result],
        is_widened: bool,
    ) -> _Result:
        kind = self.prepare(len(images), len(tokens), is_widened=is_widened, holds_actions=held is not None)
        inputs: Inputs = (images, tokens, noise) if held is None else (images, tokens, noise, held)
        return self._graphs.replay(kind, inputs, read) if self._graphs else read(self._run_once(inputs, is_widened))

    def _frame(self, views: int, capacity: int, holds_actions: bool) -> Frame:
        positions = views * TOKENS_PER_VIEW + capacity + self._chunk
        table = rotation_table(positions, self._stacks.prefix.head_size, self._round_frequencies)
        return Frame(views, capacity, self._chunk, table, self._storage, holds_actions)

    def _filled_frame(self, inputs: Inputs) -> Frame:
        frame = self._frame(len(inputs[0]), round_up(len(inputs[1]), BUCKET), holds_actions=len(inputs) > 3)
        frame.fill(*inputs)
        return frame

    def _run_once(self, inputs: Inputs, is_widened: bool = False) -> _Stages:
        return _run(self._stacks, self._scales, is_widened, self._filled_frame(inputs))
