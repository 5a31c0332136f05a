"""The inputs of one inference, in buffers that a CUDA graph can read again and again."""

import torch
from torch import Tensor

from trilith.pi05._layout import ACTION_WIDTH, IMAGE_SIZE, TOKENS_PER_VIEW
from trilith.pi05._network.projection import Storage


class Frame:
    """Room for some views and a prompt of up to `capacity` tokens. The real tokens come first."""

    def __init__(
        self, views: int, capacity: int, chunk: int, table: Tensor, storage: Storage, holds_actions: bool
    ) -> None:
        self.image_rows = views * TOKENS_PER_VIEW
        self.rows, self.chunk = self.image_rows + capacity, chunk
        self.table = storage.exact(table)
        self.images = torch.zeros(views, IMAGE_SIZE, IMAGE_SIZE, 3, dtype=storage.dtype, device=storage.device)
        self.noise = self.table.new_zeros(chunk, ACTION_WIDTH)
        self.tokens = self.table.new_zeros(capacity, dtype=torch.int64)
        self.length = self.tokens.new_full((), self.rows)
        self._black, self._mid_grey = self.table.new_tensor([-1, 255 / 2]).view(2, 1, 1, 1, 1)
        self._row_numbers = torch.arange(self.rows, device=storage.device)
        self._chunk_offsets = torch.arange(chunk, device=storage.device)
        self.is_held = self.noise.new_zeros(chunk, 1, dtype=torch.bool) if holds_actions else None
        """The rows of `noise` that are finished actions."""

    def fill(self, images: Tensor, tokens: Tensor, noise: Tensor, held: Tensor | None = None) -> None:
        """This does not wait for the GPU."""
        if images.dtype == torch.uint8:
            levels = images.to(self.images.device, non_blocking=self.images.is_cuda)
            torch.addcdiv(self._black, levels, self._mid_grey, out=self.images)
        else:
            self.images.copy_(images, non_blocking=self.images.is_cuda)
        for buffer, source in (self.tokens[: len(tokens)], tokens), (self.noise, noise):
            buffer.copy_(source, non_blocking=buffer.is_cuda)
        self.length.fill_(self.image_rows + len(tokens))
        if held is not None:
            self.noise[: len(held)].copy_(held, non_blocking=self.noise.is_cuda)
            torch.lt(self._chunk_offsets[:, None], len(held), out=self.is_held)

    def padded_prefix(self) -> tuple[Tensor, Tensor]:
        """The tokens, and every row's rotations.

        Nothing attends to the rows past the prompt. They repeat its last row, so that they saturate only if that does.
        """
        rows = self._row_numbers.minimum(self.length - 1)
        return self.tokens.index_select(0, rows[self.image_rows :] - self.image_rows), self.table.index_select(0, rows)

    def action_table(self) -> Tensor:
        """The rotations of the positions after the prefix."""
        return self.table.index_select(0, self.length + self._chunk_offsets)
