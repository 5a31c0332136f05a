"""The three stacks in a row."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from trilith._gemm.support import check_device_supports
from trilith._runtime import launcher
from trilith._runtime.device import gpu_index
from trilith._runtime.rounding import round_up
from trilith.pi05._layout import TOKENS_PER_VIEW
from trilith.pi05._network.expert import ExpertStack
from trilith.pi05._network.frame import Frame
from trilith.pi05._network.gemma import Cache, in_halves, rotation_table
from trilith.pi05._network.prefix import PrefixStack
from trilith.pi05._network.projection import FP8, Storage
from trilith.pi05._network.replay import Graphs
from trilith.pi05._network.scales import Scales
from trilith.pi05._network.vision import VisionStack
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

    def run(self, frame: Frame) -> _Stages:
        x = frame.images.new_empty(frame.rows, self.prefix.width)
        cache = x.new_empty(len(self.prefix.products), 2, frame.chunk + frame.rows, self.prefix.head_size)
        prefix_caches = [Cache(keys[frame.chunk :], values[frame.chunk :], frame.length) for keys, values in cache]
        with_actions = frame.length + frame.chunk
        expert_caches = [Cache(keys, values, with_actions, frame.chunk) for keys, values in cache]

        self.vision(frame.images, x[: frame.image_rows])
        image_tokens = x[: frame.image_rows].clone()
        self.prefix.embed(frame.tokens, x[frame.image_rows :])
        self.prefix(x, frame.table[: frame.rows], prefix_caches)
        table = frame.action_table()  # PyTorch's kernels never start early, so the expert finds the caches finished
        actions, velocities = self.expert(frame.noise, table, expert_caches)
        return _Stages(image_tokens, cache, velocities, actions)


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
    ) -> None:
        if device.type == "cuda":
            device = torch.device("cuda", gpu_index(device))
            check_device_supports(launcher.current.describe(device.index), [FP8 if dtype == "fp8" else _TYPES[dtype]])
        self._storage = storage = Storage(device, _TYPES[dtype], has_fp8=dtype == "fp8")
        self._chunk, self._round_frequencies = chunk, round_frequencies
        self._stacks = _Stacks(
            VisionStack(weights.vision, storage),
            PrefixStack(weights.prefix, storage),
            ExpertStack(weights.expert, steps, storage),
        )
        products = {name: stack.products for name, stack in self._stacks._asdict().items()}
        self._scales = Scales(products if storage.has_fp8 else {})
        self._graphs: Graphs[_Stages] | None = Graphs(device) if device.type == "cuda" else None

    def sample(self, images: Tensor, tokens: Tensor, noise: Tensor) -> Tensor:
        """Normalised actions, from (views, height, width, 3) in uint8 or in [-1, 1], token ids and noise."""
        return self._infer(images, tokens, noise, lambda stages: stages.actions.clone())

    def trace(self, images: Tensor, tokens: Tensor, noise: Tensor) -> Trace:
        """The same run as `sample`'s."""
        length = len(images) * TOKENS_PER_VIEW + len(tokens)

        def read(stages: _Stages) -> Trace:
            keys, values = stages.cache.narrow(2, self._chunk, length).clone().unbind(1)
            velocities = torch.stack(stages.velocities)
            return Trace(stages.image_tokens.clone(), in_halves(keys), values, velocities, stages.actions.clone())

        return self._infer(images, tokens, noise, read)

    def prepare(self, views: int, tokens: int) -> None:
        """Compile and capture now what `sample` would at its first call of this size."""
        self._scales.require()
        size = views, round_up(tokens, BUCKET)
        if self._graphs and size not in self._graphs:
            self._graphs.capture(size, self._frame, self._stacks.run)

    @property
    def calibration(self) -> dict[str, Tensor] | None:
        """The extent of each FP8 product's input, by the product's name."""
        return self._scales.extents

    @calibration.setter
    def calibration(self, extents: Mapping[str, Tensor]) -> None:
        self._drop_graphs()
        self._scales.set(extents)

    @torch.no_grad()
    def calibrate(self, samples: Iterable[tuple[Tensor, Tensor, Tensor]]) -> None:
        """Measure in runs with 16-bit activations and no padding."""
        self._drop_graphs()
        with self._scales.measuring():
            for images, tokens, noise in samples:
                self._run_once(images, tokens, noise, capacity=len(tokens))

    def _drop_graphs(self) -> None:
        if self._graphs:
            self._graphs.clear()

    @torch.no_grad()
    def _infer(self, images: Tensor, tokens: Tensor, noise: Tensor, read: Callable[[_Stages], _Result]) -> _Result:
        self.prepare(len(images), len(tokens))
        capacity = round_up(len(tokens), BUCKET)
        if self._graphs:
            return self._graphs.replay((len(images), capacity), (images, tokens, noise), read)
        return read(self._run_once(images, tokens, noise, capacity))

    def _frame(self, views: int, capacity: int) -> Frame:
        positions = views * TOKENS_PER_VIEW + capacity + self._chunk
        table = rotation_table(positions, self._stacks.prefix.head_size, self._round_frequencies)
        return Frame(views, capacity, self._chunk, table, self._storage)

    def _run_once(self, images: Tensor, tokens: Tensor, noise: Tensor, capacity: int) -> _Stages:
        frame = self._frame(len(images), capacity)
        frame.fill(images, tokens, noise)
        return self._stacks.run(frame)
