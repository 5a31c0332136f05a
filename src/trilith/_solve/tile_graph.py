"""The launches of tile_graph.cu.

FP32 factors are surveyed, and each sweep is launched twice: for those that FP16 planes suit, and in FP64 for others.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch

from trilith._runtime.arguments import Pointer
from trilith._runtime.device import DeviceInfo
from trilith._runtime.kernel import Launch, struct_of
from trilith._runtime.rounding import divide_up
from trilith._runtime.sequence import WORD_BYTES, Launches
from trilith._solve.costs import Costs
from trilith._solve.sweeps import Sweep, kernel_for
from trilith._tiles import BLOCK, WARP
from trilith._tiles.counters import COUNTER_WORDS, COUNTERS, clearing_launch, counter_at
from trilith._tiles.graphs import NARROW, WIDE, Graph, Room, graph_launch, group_of, panel_for
from trilith._tiles.launches import triangular

_PACKED, _SOLVED = Pointer("packed", torch.int32), Pointer("solved", torch.int32)
_PASSED_ON, _SURVEYS = counter_at(0), counter_at(1)
_COUNTERS_IN_A_SURVEY = 2
_SURVEY_WARPS = 8

_MAX_ORDER_WITHOUT_PANELS = 2048  # the steps of a panel wait for each other, which short ones feel

# By the bytes of an entry, and the tile.
_COSTS = {
    (4, NARROW): Costs(5.7, 6.1, 0.4),
    (4, WIDE): Costs(13, 18, 2.0),
    (8, NARROW): Costs(5.1, 5.2, 1.4),
    (8, WIDE): Costs(17, 13, 8.4),
}
_PACKED_TILES_FOR_A_TASK = 4


def microseconds(tile: int, sweeps: Sequence[Sweep], device: DeviceInfo) -> float:
    """The estimated time. An inverse has half of the tasks, and a third of the products."""
    if tile == WIDE and not device.has_wgmma:
        return math.inf
    sweep = sweeps[0]
    steps, bands = divide_up(sweep.n, tile), divide_up(sweep.vectors, tile)
    tiles, length = (triangular(steps), steps * 2 / 3) if sweep.starts_from_identity else (bands * steps, steps)
    share = sweep.batch / device.sm_count
    return _COSTS[sweep.element_bytes, tile].total(
        steps=steps,
        tasks=share * (tiles + steps**2 / 2 / _PACKED_TILES_FOR_A_TASK),
        products=share * tiles * length,
        sweeps=len(sweeps),
        launches=(1 + len(sweeps)) * len(_computed_in(sweep)),
    )


def launches(tile: int, sweeps: Sequence[Sweep], device: DeviceInfo) -> Launches:
    """All sweeps' launches. They run in turn, so they share the room for packed tiles, but not their counters."""
    first = sweeps[0]
    batch, steps, bands = first.batch, divide_up(first.n, tile), divide_up(first.vectors, tile)
    is_surveyed = first.element_bytes == 4
    kernels = [_survey(first, device)] if is_surveyed else []
    counters = 1 + is_surveyed * batch * _COUNTERS_IN_A_SURVEY
    for sweep in sweeps:
        for element_bytes in _computed_in(sweep):
            graph = choose_graph(tile, sweep, element_bytes, device)
            has_units = int(element_bytes == 4)
            kernel_with = partial(kernel_for, sweep, "tile_graph", element_bytes, device, FAST=0, ROW_UNITS=has_units)
            launch = graph_launch(kernel_with, graph, _room(tile, element_bytes), batch * (1 + bands) * steps, device)
            workspace = _PACKED, _SOLVED, counter_at(counters), _SURVEYS, _PASSED_ON
            kernels.append(launch._replace(words=struct_of([], sweep, workspace, graph.group, graph.panel)))
            counters += 1 + batch * (bands + steps)

    tile_words = tile**2 * 8 // WORD_BYTES  # FP64 takes more than planes and their units
    regions = {
        COUNTERS.name: counters * COUNTER_WORDS,
        _PACKED.name: batch * triangular(steps) * tile_words,
        _SOLVED.name: batch * bands * steps * tile_words,
    }
    return Launches([clearing_launch(counters, device), *kernels], regions)


def choose_graph(tile: int, sweep: Sweep, element_bytes: int, device: DeviceInfo) -> Graph:
    """The order of the tasks. The panel suits the halfway point, where a step reads half of each band of its group."""
    group = group_of(sweep.batch * divide_up(sweep.vectors, tile), tile)
    panel = panel_for(group * tile * sweep.n / 2 * element_bytes, device) if sweep.n > _MAX_ORDER_WITHOUT_PANELS else 1
    return Graph(tile, 2 if tile == NARROW and _room(tile, element_bytes).can_share_an_sm(device) else 1, group, panel)


def _computed_in(sweep: Sweep) -> tuple[int, ...]:
    return (4, 8) if sweep.element_bytes == 4 else (8,)


def _room(tile: int, element_bytes: int) -> Room:
    """Beside the ring are the tile, its trays and its units."""
    in_a_stage, beside = (1, tile // BLOCK) if element_bytes == 4 else (0, 1)
    column_bytes = tile * element_bytes
    return Room((2 * BLOCK + in_a_stage) * column_bytes, (tile + 2 * BLOCK + beside) * column_bytes)


def _survey(sweep: Sweep, device: DeviceInfo) -> Launch:
    blocks, words = divide_up(sweep.batch * sweep.n, _SURVEY_WARPS), struct_of([], sweep.l, sweep.batch, _SURVEYS)
    return Launch(kernel_for(sweep, "survey", 4, device), blocks, _SURVEY_WARPS * WARP, 0, words)
