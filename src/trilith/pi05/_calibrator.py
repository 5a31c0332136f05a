"""An FP8 policy's scales: measuring, saving and restoring them, and which calls they hold for."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from trilith._errors import ArgumentError
from trilith.pi05._calibration import Calibration, fingerprint, read_calibration, write_calibration
from trilith.pi05._checkpoint.description import Description
from trilith.pi05._errors import PolicyWarning
from trilith.pi05._faults import Faults
from trilith.pi05._images import BLACK
from trilith.pi05._network import CalibrationReport, Network
from trilith.pi05._options import PathName
from trilith.pi05._tensors import Inputs
from trilith.pi05._weights import Weights

_ENOUGH_SAMPLES = 8
_LEAST_DEVIATION = 4 / 127.5
"""Four levels of 255. A covered camera's noise stays below that."""


class Calibrator:
    """It is made before the network, so that a file that does not fit is refused before the GPU is filled."""

    def __init__(self, weights: Weights, description: Description, saved: PathName | None) -> None:
        self._conditions = {
            "weights": fingerprint(weights),
            "chunk": str(description.chunk),
            "steps": str(description.steps),
            "round_frequencies": str(description.round_frequencies),
            **(description.translator.conditions() if description.translator else {}),
        }
        self._calibration = None if saved is None else read_calibration(Path(saved).expanduser(), self._conditions)

    def restore(self, network: Network) -> None:
        """Give it the saved scales, if there are any."""
        if self._calibration:
            network.calibration = self._calibration.scales

    def measure(self, network: Network, samples: Sequence[Inputs], faults: Faults) -> CalibrationReport:
        """The new scales replace any earlier ones."""
        for number, (images, *_) in enumerate(samples):
            for view in (view for view, image in enumerate(images) if _is_blank(image)):
                faults.report("blank_images", f"sample {number}: view {view} is blank, as from a camera that is off")
        if len(samples) < _ENOUGH_SAMPLES:
            advice = f"with fewer than {_ENOUGH_SAMPLES} samples, later calls are more likely to saturate"
            warnings.warn(f"the calibration has {len(samples)}: {advice}", PolicyWarning, stacklevel=3)
        report = network.calibrate(samples)
        assert network.calibration is not None
        self._calibration = Calibration(network.calibration, {len(images) for images, *_ in samples})
        return report

    def save(self, path: PathName) -> None:
        """With all that they were measured under."""
        write_calibration(Path(path).expanduser(), self._needed(), self._conditions)

    def covered(self, view_counts: set[int]) -> set[int]:
        """Those that the samples had. There must be one."""
        calibrated = self._needed().view_counts
        if view_counts.isdisjoint(calibrated):
            given, known = (" or ".join(map(str, sorted(counts))) for counts in (view_counts, calibrated))
            raise ArgumentError(f"there are {given} views, but the calibration's samples had {known}")
        return view_counts & calibrated

    def _needed(self) -> Calibration:
        if self._calibration is None:
            raise ArgumentError("dtype 'fp8' needs scales: call calibrate, or give a saved calibration")
        return self._calibration


def _is_blank(image: Tensor) -> bool:
    """Whether it is nearly one colour, apart from black rows and columns such as its padding."""
    pixels = image / 127.5 - 1 if image.dtype == torch.uint8 else image.float()
    is_lit = (pixels > BLACK).any(-1)
    inner = pixels[is_lit.any(1)][:, is_lit.any(0)].flatten(0, 1)
    return len(inner) < 2 or bool(inner.std(0).max() < _LEAST_DEVIATION)
