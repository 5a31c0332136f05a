"""The network, with checked results: FP8's scales hold, it has not saturated, and the actions are finite."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trilith.pi05._calibrator import Calibrator
from trilith.pi05._checkpoint.description import Description
from trilith.pi05._errors import NonFiniteActionsError, SaturationError
from trilith.pi05._network import Network
from trilith.pi05._options import Options
from trilith.pi05._statistics import Floats
from trilith.pi05._tensors import Inputs
from trilith.pi05._weights import Weights


class Sampled(NamedTuple):
    """Normalised actions."""

    on_device: Tensor
    on_host: Floats
    dtype: str
    """That in which they were computed."""


class Sampler:
    """One thread at a time may use it."""

    def __init__(
        self, weights: Weights, description: Description, dtype: str, device: torch.device, options: Options
    ) -> None:
        self.dtype, self.device = dtype, device
        self.calibrator = Calibrator(weights, description, options.calibration) if dtype == "fp8" else None
        self._falls_back = dtype == "fp8" and options.on_saturation != "raise"
        self._holds_actions = description.max_delay > 0
        self.network = Network(
            weights,
            chunk=description.chunk,
            steps=description.steps,
            dtype=dtype,
            device=device,
            round_frequencies=description.round_frequencies,
            offloads=dtype == "fp8" and not self._falls_back,
            holds_actions=self._holds_actions,
        )
        if self.calibrator:
            self.calibrator.restore(self.network)

    def __call__(self, inputs: Inputs) -> Sampled:
        """It waits for the GPU."""
        if self.calibrator:
            self.calibrator.covered({len(inputs[0])})
        sampled = self._finite(self.network.sample(*inputs), self.dtype)
        if sampled is None and self._falls_back:
            sampled = self._finite(self.network.sample(*inputs, is_widened=True), "bf16")
        if sampled is None:
            raise self._failure()
        return sampled

    def warm_up(self, view_counts: set[int], max_tokens: int) -> None:
        """Also for BF16's answers: a moving robot cannot wait for a compiler."""
        for views, tokens, is_widened, holds_actions in itertools.product(
            self.calibrator.covered(view_counts) if self.calibrator else view_counts,
            range(max_tokens, 0, -1),
            {False, self._falls_back},
            {False, self._holds_actions},
        ):
            self.network.prepare(views, tokens, is_widened=is_widened, holds_actions=holds_actions)

    def _finite(self, actions: Tensor, dtype: str) -> Sampled | None:
        on_host = actions.cpu().numpy()
        return Sampled(actions, on_host, dtype) if np.isfinite(on_host).all() else None

    def _failure(self) -> Exception:
        if self.dtype == "fp8" and not self._falls_back:
            return SaturationError(
                "FP8 has saturated: an activation is about twice the calibration's largest, or more. "
                "Calibrate with observations like this one, or give on_saturation as 'bf16'"
            )
        cause = "FP16 may have overflowed: try 'bf16'" if self.dtype == "fp16" else "the weights may be damaged"
        return NonFiniteActionsError(f"the actions hold Inf or NaN; {cause}")
