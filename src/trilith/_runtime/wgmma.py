"""The text of Hopper's warpgroup product, which `hopper.cuh` takes as defines."""

import torch

_PTX_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}


def wgmma_defines(width: int, left: torch.dtype, right: torch.dtype) -> dict[str, str]:
    """The parts of a wgmma whose text depends on its width and types. Three operands come before its sums."""
    sums = range(width // 2)
    return {
        "WGMMA_FORM": f'"m64n{width}k{32 // left.itemsize}.f32.{_PTX_TYPES[left]}.{_PTX_TYPES[right]}"',
        "WGMMA_FLAGS": '"1, 1"' if left.itemsize == 1 else '"1, 1, 0, 0"',
        "WGMMA_NAMES": '"' + ", ".join(f"%{3 + index}" for index in sums) + '"',
        "WGMMA_SUMS": ", ".join(f'"+f"(sums[{index}])' for index in sums),
    }
