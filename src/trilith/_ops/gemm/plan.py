"""How a product is cut into tiles. A pure function of sizes, a type and the device: nothing is timed."""

import functools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch

from trilith._errors import ArgumentError
from trilith._jit.device import DeviceInfo
from trilith._kernels.launches import BLOCK, OLDEST_CAPABILITY, WARP
from trilith._ops.gemm import sm90_plan, strided_plan, tiling
from trilith._ops.gemm.compute_types import arithmetic_of
from trilith._ops.gemm.product import GemmKernel, Sizes, Tile
from trilith._rounding import divide_up
from trilith._tensor.checks import Precision

_MIN_STEPS_IN_A_PART = 4
_MAX_PARTS = 128
_PLANES = {"full": 2, "fast": 1}

# Packing costs launches and three passes over the operands, which only a large and fat product earns back.
_MIN_PRODUCTS_TO_PACK = 1 << 30
_MIN_REUSE_TO_PACK = 192
_MIN_DEPTH_TO_PACK = 128
# On an H100, in microseconds: for the launches, for each entry of an operand, for each term of a tile's sums, and
# for a tile's addend.
_PACKED_START, _PACKED_ENTRY, _PACKED_TERM, _PACKED_ADDEND = 20, 4e-6, 0.019, 10


class Layout(NamedTuple):
    """What a plan needs to know of the operands' layouts. The defaults are those of `x @ weight.mT`."""

    kernels: frozenset[GemmKernel] = frozenset(GemmKernel)
    """Those that can take them."""
    may_pack: bool = True
    is_along_depth: bool = True
    """The larger operand is contiguous along it."""
    has_addend: bool = False
    is_triangle: bool = False
    """Only one of the result's triangles is computed."""


USUAL_LAYOUT = Layout()


@dataclass(frozen=True)
class GemmPlan:
    """How a product is computed. `plan_gemm` makes one."""

    tile: Tile
    """The rows and columns that one thread block computes, and the depth that it takes at a step."""
    warps: int
    stages: int
    """How many steps' operands are on their way at once."""
    split_k: int
    """Into how many parts the depth is split. They are added in a fixed order."""
    dtype: torch.dtype
    precision: Precision
    _planes: int = field(repr=False)
    """How many FP16 planes FP32 operands are packed into; 0 if they are not."""
    _capability: tuple[int, int] = field(repr=False)
    _kernel: GemmKernel = field(repr=False)

    def _for_triton(self) -> "GemmPlan":
        """The nearest plan for Triton's kernel, whose sides are powers of two, to one for sm90.cu."""
        rows, columns, step = self.tile
        tile = 1 << rows.bit_length() - 1, columns, step
        warps = 8 if self.warps > 8 else 4
        return replace(self, tile=tile, warps=warps, stages=min(self.stages, 4), _kernel=GemmKernel.TRITON)

    def _numbers(self) -> tuple[int, ...]:
        """The plan as integers, which an operator can take."""
        return *self.tile, self.warps, self.stages, self.split_k, self._planes, *self._capability, int(self._kernel)


def plan_from(numbers: tuple[int, ...], dtype: torch.dtype, precision: Precision, device: DeviceInfo) -> GemmPlan:
    """The caller's plan, back from `GemmPlan._numbers`."""
    rows, columns, step, warps, stages, split_k, planes, major, minor, kernel = numbers
    if (major, minor) != device.capability:
        raise ArgumentError(f"plan is for sm_{major}{minor}, but {device.name} is {device.architecture}")
    tile = rows, columns, step
    plan = GemmPlan(tile, warps, stages, split_k, dtype, precision, planes, device.capability, GemmKernel(kernel))
    if not _can_run(plan, device):
        raise ArgumentError(f"plan is {plan}, but {device.name} cannot run that; use one from plan_gemm")
    return plan


def _can_run(plan: GemmPlan, device: DeviceInfo) -> bool:
    """Whether a plan is sound: a caller may have changed its fields."""
    if plan._kernel.is_strided:
        is_split_well = 1 <= plan.split_k <= (1 if plan._kernel is GemmKernel.TINY else strided_plan.MAX_PARTS)
        return is_split_well and replace(plan, split_k=1) in _strided_plans(plan.dtype, plan.precision, device)
    allowed_planes = (0, _PLANES[plan.precision]) if plan.dtype == torch.float32 else (0,)
    if plan.split_k not in range(1, _MAX_PARTS + 1) or plan.stages < 2 or plan._planes not in allowed_planes:
        return False
    if plan._kernel is GemmKernel.SM90:
        tiles = sm90_plan.tiles(plan.dtype, plan.precision, device)
        is_known = plan.warps == sm90_plan.warps(plan.tile) and plan.tile in tiles
        return is_known and plan.stages <= sm90_plan.stages(plan.tile, device)
    arithmetic = arithmetic_of(plan.dtype, plan.precision, plan._planes, device)
    return (
        plan.warps in (2, 4, 8)
        and tiling.is_allowed(plan.tile, arithmetic)
        and plan.stages <= tiling.fitting_stages(plan.tile, arithmetic, device)
    )


@functools.lru_cache(maxsize=4096)
def choose_plan(
    sizes: Sizes,
    dtype: torch.dtype,
    precision: Precision,
    device: DeviceInfo,
    choice: Tile | str | None = None,
    layout: Layout = USUAL_LAYOUT,
) -> GemmPlan:
    """The candidate that the models find quickest. `choice` is a tile, or one of `tiling.TILE_SHAPES`."""
    planes = _planes_for(sizes, precision, device) if dtype == torch.float32 and layout.may_pack else 0
    strided = _strided_plan(sizes, dtype, precision, device, layout, planes > 0)
    if strided and choice in (None, strided.tile):
        return strided
    if GemmKernel.SM90 in layout.kernels and sm90_plan.is_worth_it(sizes, dtype, device):
        tiles = [tile for tile in sm90_plan.tiles(dtype, precision, device) if choice in (None, tile)]
        if tiles:
            return _sm90_plan(tiles, sizes, dtype, precision, device)
    kind = dtype, precision, planes, device.capability, GemmKernel.TRITON
    arithmetic = arithmetic_of(dtype, precision, planes, device)
    candidates = [
        GemmPlan(tile, tiling.warps(tile, arithmetic), stages, parts, *kind)
        for tile in tiling.tiles(sizes, arithmetic, choice)
        for parts in _splits(tile, sizes, device)
        if (stages := tiling.stages(tile, parts, sizes, arithmetic, device))
    ]
    if not candidates:
        raise ArgumentError(
            f"tile is {choice!r}, but that does not fit this {dtype} product on {device.architecture}; "
            f"try smaller sides from {tiling.TILE_SIDES} and a depth from {arithmetic.steps}"
        )
    return min(
        candidates, key=lambda plan: tiling.clocks(plan.tile, plan.split_k, plan.stages, sizes, arithmetic, device)
    )


def _sm90_plan(
    tiles: list[Tile], sizes: Sizes, dtype: torch.dtype, precision: Precision, device: DeviceInfo
) -> GemmPlan:
    has_terms = sm90_plan.sums_in_registers(dtype, precision, device)
    candidates = ((tile, parts) for tile in tiles for parts in _splits(tile, sizes, device, sm90_plan.CLUSTER_SPLITS))
    tile, parts = min(candidates, key=lambda each: sm90_plan.clocks(each[0], each[1], sizes, has_terms, device))
    warps, stages = sm90_plan.warps(tile), sm90_plan.stages(tile, device)
    return GemmPlan(tile, warps, stages, parts, dtype, precision, 0, device.capability, GemmKernel.SM90)


@functools.cache
def _strided_plans(dtype: torch.dtype, precision: Precision, device: DeviceInfo) -> list[GemmPlan]:
    """All that the strided kernels can be given, without a split."""
    if device.capability < OLDEST_CAPABILITY or dtype.itemsize == 1:
        return []
    warps, run = strided_plan.THREADS // WARP, strided_plan.run_terms(dtype)
    steps = (run << shift for shift in range(strided_plan.THREADS.bit_length()))
    shapes: list[tuple[GemmKernel, Tile, int, int]] = [
        (GemmKernel.TINY, (BLOCK, BLOCK, BLOCK), warps, 1),
        *((GemmKernel.SIMT, (strided_plan.GROUP_ROWS, 1, step), warps, 1) for step in steps),
        *(variant[:4] for variant in strided_plan.variants(dtype, device)),
    ]
    return [GemmPlan(*shape[1:], 1, dtype, precision, 0, device.capability, shape[0]) for shape in shapes]


def _strided_plan(
    sizes: Sizes, dtype: torch.dtype, precision: Precision, device: DeviceInfo, layout: Layout, could_pack: bool
) -> GemmPlan | None:
    """The best of those, unless another kernel is quicker."""
    plans = {
        (plan._kernel, plan.tile): plan
        for plan in _strided_plans(dtype, precision, device)
        if plan._kernel in layout.kernels and strided_plan.can_take(plan._kernel, sizes)
    }
    if tiny := plans.get((GemmKernel.TINY, (BLOCK, BLOCK, BLOCK))):
        return tiny
    lanes, parts = strided_plan.simt_shape(sizes, dtype, layout.is_along_depth, device)
    simt = plans.get((GemmKernel.SIMT, (strided_plan.GROUP_ROWS, 1, lanes * strided_plan.run_terms(dtype))))
    # Tiles are quicker where a matrix is read across its rows. So are Triton's for 16-bit types, if there are enough.
    suits_simt = layout.is_along_depth or sizes.k < BLOCK or not strided_plan.variants(dtype, device)
    if simt and (sizes.m * sizes.n < BLOCK or (suits_simt and dtype.itemsize >= 4)):
        return replace(simt, split_k=parts)

    times = {
        replace(plans[variant[:2]], split_k=parts): strided_plan.microseconds(
            variant, parts, sizes, dtype, device, layout.is_triangle
        )
        for variant in strided_plan.variants(dtype, device)
        if variant[:2] in plans
        for parts in strided_plan.splits(variant, sizes, device, layout.is_triangle)
    }
    best = min(times, key=times.__getitem__, default=None)
    if best and could_pack and not (precision == "full" and times[best] < _packed_microseconds(sizes, layout, device)):
        return None
    return best


def _packed_microseconds(sizes: Sizes, layout: Layout, device: DeviceInfo) -> float:
    """On other GPUs than Hopper, what may be packed always is."""
    m, n, k, batch = sizes
    tiles = sizes.tiles(128, 128, layout.is_triangle)
    waves = tiles / device.sm_count
    each_tile = k * _PACKED_TERM + layout.has_addend * _PACKED_ADDEND
    summing = (divide_up(tiles, device.sm_count) if waves > 0.5 else waves) * each_tile
    return _PACKED_START + batch * (m + n) * k * _PACKED_ENTRY + summing if device.has_wgmma else 0


def _planes_for(sizes: Sizes, precision: Precision, device: DeviceInfo) -> int:
    m, n, k, batch = sizes
    is_fat = m * n >= _MIN_REUSE_TO_PACK * (m + n) and k >= _MIN_DEPTH_TO_PACK
    if not is_fat or batch * m * n * k < _MIN_PRODUCTS_TO_PACK or device.capability < (8, 0):
        return 0
    return _PLANES[precision]


def _splits(tile: Tile, sizes: Sizes, device: DeviceInfo, others: tuple[int, ...] = ()) -> list[int]:
    """No split, as many parts as give each SM one or two, or any of the `others` that are fewer."""
    most = min(sizes.k // (_MIN_STEPS_IN_A_PART * tile[2]), _MAX_PARTS)
    tiles = max(1, sizes.tiles(*tile[:2]))
    usual = [max(1, min(each * device.sm_count // tiles, most)) for each in (0, 1, 2)]
    return [*usual, *(parts for parts in others if parts < usual[1])]
