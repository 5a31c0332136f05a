"""The launch of a kernel that is built on block_group.cuh."""

from enum import IntEnum
from typing import Annotated, NamedTuple

import torch

from trilith._jit.arguments import ALIGNMENT, Pointer, Workspace
from trilith._jit.device import DeviceInfo
from trilith._jit.kernel import PORTABLE_CLUSTER, Kernel, Launch
from trilith._kernels.launches import share_of
from trilith._kernels.tile_graph import COUNTER_WORDS

_MOST_GPCS = 8  # a cluster lies within one, and SMs come in pairs
_MOST_BLOCKS = 128


class Link(IntEnum):
    """How a group's thread blocks talk."""

    ALONE = 0
    CLUSTER = 1
    GRID = 2


class BlockGroups(NamedTuple):
    """Part of a kernel's argument. The addresses serve only `Link.GRID`, and what they hold starts as zeros."""

    size: int
    arrivals: Annotated[Pointer | int, "int*"] = 0
    packets: Annotated[Pointer | int, "Packet*"] = 0


def largest_cluster(device: DeviceInfo) -> int:
    """Clusters have been tried only on Hopper. One that is not portable needs a GPC that is sure to hold it."""
    if not device.has_wgmma or device.sm_count < 2 * PORTABLE_CLUSTER:
        return 1
    return 2 * PORTABLE_CLUSTER if device.sm_count > _MOST_GPCS * (2 * PORTABLE_CLUSTER - 2) else PORTABLE_CLUSTER


def largest_group(device: DeviceInfo) -> int:
    """Each thread block may need an SM to itself."""
    return min(_MOST_BLOCKS, device.sm_count)


class BlockGroup(NamedTuple):
    """The thread blocks that share a matrix."""

    size: int
    message_bytes: int
    device: DeviceInfo

    @property
    def link(self) -> Link:
        """The quickest that reaches them all."""
        return (
            Link.ALONE if self.size == 1 else Link.CLUSTER if self.size <= largest_cluster(self.device) else Link.GRID
        )

    @property
    def defines(self) -> dict[str, int]:
        """Those that the header needs."""
        return {"LINK": int(self.link), "COUNTER_WORDS": COUNTER_WORDS}

    @property
    def inbox_bytes(self) -> int:
        """Of shared memory."""
        return ALIGNMENT + (self.size > 1) * 2 * self.size * self.message_bytes

    def launch(
        self, kernel: Kernel, batch: int, threads: int, shared_bytes: int, zeroed: Workspace
    ) -> tuple[Launch, BlockGroups]:
        """A cooperative launch has only as many groups as fit at once, which go through the batch."""
        if batch * self.size <= self.device.sm_count:  # under PDL they would crowd onto the SMs that are free first
            shared_bytes = max(shared_bytes, share_of(self.device, 2) + ALIGNMENT)
        if self.link is not Link.GRID:
            return Launch(kernel, batch * self.size, threads, shared_bytes, cluster=self.size), BlockGroups(self.size)
        groups = min(batch, self.device.sm_count // self.size)
        arrivals = zeroed.take(torch.int32, groups * COUNTER_WORDS)
        packets = zeroed.take(torch.int64, groups * 2 * self.size * self.message_bytes // 4)
        launch = Launch(kernel, groups * self.size, threads, shared_bytes, is_cooperative=True)
        return launch, BlockGroups(self.size, arrivals, packets)
