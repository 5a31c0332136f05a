"""Normalisation of the state and the actions, to the bit as openpi and lerobot do it: a bin's edge is at stake."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trilith.pi05._errors import CheckpointError
from trilith.pi05._layout import ACTION_WIDTH

Floats = NDArray[np.floating[Any]]

_LEROBOT_RANGES = {"QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90"), "MIN_MAX": ("min", "max")}
LEROBOT_MODES = ("IDENTITY", "MEAN_STD", *_LEROBOT_RANGES)
_OPENPI_EPSILON = 1e-6
_DEVIATIONS = 2.33
"""From the mean to q99, in a normal distribution."""


class Scaling(NamedTuple):
    """Between a robot's units and the network's. Values may have fewer columns than the statistics."""

    origin: Floats
    divisor: Floats
    factor: Floats
    shift: int

    @classmethod
    def identity(cls, size: int) -> "Scaling":
        """For values that are in the network's units already."""
        ones = np.ones(size, np.float32)
        return cls(np.zeros_like(ones), ones, ones, shift=0)

    def normalised(self, values: Floats) -> Floats:
        """In the network's units."""
        size = values.shape[-1]
        return (values.astype(self.origin.dtype) - self.origin[:size]) / self.divisor[:size] - self.shift

    def restored(self, values: Floats) -> Floats:
        """In the robot's units."""
        size = values.shape[-1]
        return (values + self.shift) * self.factor[:size] + self.origin[:size]

    def before_normalising(self, values: Floats) -> Floats:
        """The inverse of `normalised`. `restored` is not that where a deviation is 0."""
        return self._replace(factor=self.divisor).restored(values)

    def steadied(self, values: Floats) -> Floats:
        """Columns that rested in training get the value at which they did. Any other would be divided by an epsilon."""
        size = values.shape[-1]
        return np.where(self.factor[:size] < _OPENPI_EPSILON, self.origin[:size], values)

    @property
    def size(self) -> int:
        """The number of columns, with any padding."""
        return len(self.origin)

    @property
    def unpadded_size(self) -> int:
        """Statistics may have been filled up to the network's width with columns that are always zero."""
        is_used = np.abs(self.origin) + self.factor >= _OPENPI_EPSILON
        return len(np.trim_zeros(is_used, "b")) if self.size == ACTION_WIDTH else self.size

    def fits(self, size: int) -> bool:
        """Whether a robot with so many columns can be the one that the statistics are of."""
        return self.unpadded_size <= size <= self.size


class Statistics(NamedTuple):
    """Those of one quantity, by name, such as mean and q01."""

    where: str
    values: Mapping[str, Any]

    def as_openpi(self) -> Scaling:
        """Quantiles, which openpi takes for every pi0.5 model."""
        low, high = self._pair("q01", "q99", np.float64)
        half = (self._not_negative(high - low, "q99 - q01") + _OPENPI_EPSILON) / 2
        return Scaling(low, half, half, shift=1)

    def as_lerobot(self, mode: str, epsilon: float, size: int) -> Scaling:
        """`size` counts only if nothing is normalised and there are no statistics."""
        if mode == "IDENTITY":
            return Scaling.identity(np.size(self.values["mean"]) if "mean" in self.values else size)
        if mode == "MEAN_STD":
            mean, deviation = self._pair("mean", "std", np.float32)
            return Scaling(mean, self._not_negative(deviation, "std") + np.float32(epsilon), deviation, shift=0)
        lower, upper = _LEROBOT_RANGES[mode]
        low, high = self._pair(lower, upper, np.float32)
        span = self._not_negative(high - low, f"{upper} - {lower}")
        half = np.where(span == 0, np.float32(epsilon), span) / 2
        return Scaling(low, half, half, shift=1)

    def bounds(self) -> tuple[Floats, Floats] | None:
        """The widest range that they give, if any."""
        for lower, upper in ("min", "max"), ("q01", "q99"), ("q10", "q90"), ("mean", "std"):
            if self.values.get(lower) is not None and self.values.get(upper) is not None:
                one, other = self._pair(lower, upper, np.float64)
                return (one - _DEVIATIONS * other, one + _DEVIATIONS * other) if upper == "std" else (one, other)
        return None

    def _pair(self, first: str, second: str, dtype: type[np.floating[Any]]) -> tuple[Floats, Floats]:
        one, other = self._vector(first, dtype), self._vector(second, dtype)
        if len(one) != len(other):
            raise CheckpointError(f"{self.where}: {first} has {len(one)} numbers, but {second} has {len(other)}")
        return one, other

    def _vector(self, name: str, dtype: type[np.floating[Any]]) -> Floats:
        if self.values.get(name) is None:
            raise CheckpointError(f"{self.where}: there is no {name}; give statistics that have it as norm_stats")
        try:
            vector = np.array(self.values[name], dtype)
        except (TypeError, ValueError, OverflowError):
            vector = np.empty(0, dtype)
        if vector.ndim != 1 or not vector.size or not np.isfinite(vector).all():
            raise CheckpointError(f"{self.where}: {name} is not a list of finite numbers")
        return vector

    def _not_negative(self, spread: Floats, name: str) -> Floats:
        if (spread < 0).any():
            raise CheckpointError(f"{self.where}: {name} is negative in column {spread.argmin()}")
        return spread
