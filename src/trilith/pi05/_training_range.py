"""Telling a state or an action in the wrong units from one that training merely did not reach."""

from typing import NamedTuple

import numpy as np

from trilith.pi05._faults import Faults
from trilith.pi05._statistics import Floats

_FAR = 2
"""In widths of a column's range."""
_STILL = 0.01
"""A range that is no movement in radians, metres or any smaller unit."""
_LEAST_WIDTH = 0.05
"""Of a narrow column that moved. A joint that rested in training has no width of its own to judge by."""
_JUST_OUTSIDE = 0.05
_LEAST_COLUMNS = 4
"""Fewer may all be just outside by chance."""


class TrainingRange(NamedTuple):
    """Where the states or the actions of training lay, in the units of the statistics."""

    low: Floats
    high: Floats

    def check(self, values: Floats, faults: Faults, fault: str = "far_state", name: str = "the state") -> None:
        """It is far if one column is far outside, or if all are outside."""
        low, high = self.low[: len(values)], self.high[: len(values)]
        outside = np.maximum(low - values, values - high)
        if outside.max() <= 0:  # the usual case, in which the robot should not wait for the rest
            return
        widths = np.maximum(high - low, _LEAST_WIDTH * _narrow_movement(high - low))
        far = outside > _FAR * widths
        if len(values) >= _LEAST_COLUMNS and (outside > _JUST_OUTSIDE * widths).all():
            far[:] = True
        if far.any():
            first = far.argmax()
            faults.report(
                fault,
                f"{name} is far outside the training range in columns {np.flatnonzero(far).tolist()}: column "
                f"{first} is {values[first]:.4g}, and was from {low[first]:.4g} to {high[first]:.4g}. "
                "Check its units and its order",
            )


def _narrow_movement(widths: Floats) -> float:
    """Wide columns may have other units. Among many, the very narrowest may be a joint that trembled in degrees."""
    moved = np.sort(widths[widths > _STILL])
    return float(moved[int(len(moved) > _LEAST_COLUMNS)] if len(moved) else widths.max())
