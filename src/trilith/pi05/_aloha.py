"""Between an ALOHA's own joint angles and gripper openings and those on which openpi trains."""

import numpy as np

from trilith.pi05._statistics import Floats

JOINTS = (0, 1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 12)
_GRIPPERS = [6, 13]
_SIGNS = np.tile([1.0, -1, -1, 1, 1, 1, 1], 2)

# A gripper closed and open: the fingers' travel in metres, and its motor's angle in radians.
_FINGER_TRAVEL = (0.01844, 0.058)
_TRAINED_ANGLES = (0.5476, 1.6296)
_COMMANDED_ANGLES = (-0.6213, 1.491)
_HORN_METRES = 0.022
_LINK_METRES = 0.036


def state_for_network(state: Floats) -> Floats:
    """The robot reports how far its fingers are open; the network knows the angle of the crank that moves them."""
    converted: Floats = state * _SIGNS
    closed, opened = _FINGER_TRAVEL
    travel = closed + converted[_GRIPPERS] * (opened - closed)
    sine = (_HORN_METRES**2 + travel**2 - _LINK_METRES**2) / (2 * _HORN_METRES * travel)
    converted[_GRIPPERS] = _share_of(_TRAINED_ANGLES, np.arcsin(sine.clip(-1, 1)))
    return converted


def actions_for_robot(actions: Floats) -> Floats:
    """The network's gripper actions are radians from closed, unlike its gripper states."""
    converted: Floats = actions * _SIGNS
    converted[:, _GRIPPERS] = _share_of(_COMMANDED_ANGLES, converted[:, _GRIPPERS] + _TRAINED_ANGLES[0])
    return converted


def actions_for_network(actions: Floats) -> Floats:
    """The inverse of `actions_for_robot`."""
    converted: Floats = actions * _SIGNS
    closed, opened = _COMMANDED_ANGLES
    converted[:, _GRIPPERS] = closed + converted[:, _GRIPPERS] * (opened - closed) - _TRAINED_ANGLES[0]
    return converted


def _share_of(limits: tuple[float, float], angles: Floats) -> Floats:
    closed, opened = limits
    return (angles - closed) / (opened - closed)
