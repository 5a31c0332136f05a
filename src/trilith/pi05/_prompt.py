"""From the task's text and the robot's state to token ids."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trilith._runtime.errors import ArgumentError
from trilith.pi05._errors import CheckpointError, warn
from trilith.pi05._statistics import Floats

if TYPE_CHECKING:
    from sentencepiece import SentencePieceProcessor

MAX_TOKENS = 200
"""Unless the checkpoint says otherwise."""

_MAX_CHARACTERS = 10_000
_BIN_EDGES = np.arange(256) / 128 - 1


class Wording(NamedTuple):
    """The form that prompts had in training."""

    has_state: bool
    padded_state_size: int
    """A shorter state is filled up with zeros."""
    max_tokens: int

    def tokens_of(self, text: str, state: Floats | None, tokenizer: "SentencePieceProcessor") -> Tensor:
        """`state` is normalised, and is None for the form without it."""
        if len(text) > _MAX_CHARACTERS:
            raise ArgumentError(f"prompt has {len(text)} characters, but at most {_MAX_CHARACTERS} are taken")
        task = text.strip().replace("_", " ").replace("\n", " ")
        pieces = [task, "\n"] if state is None else [f"Task: {task}, State: {self._bins(state)};\nAction: "]
        tokens = [tokenizer.bos_id(), *(token for piece in pieces for token in tokenizer.encode(piece))]
        if len(tokens) > self.max_tokens:
            warn(f"the prompt has more than {self.max_tokens} tokens, so its end is cut off, as it was in training")
        return torch.from_numpy(np.array(tokens[: self.max_tokens], np.int64))

    def _bins(self, state: Floats) -> str:
        """A value below -1 is in bin -1."""
        padded = np.concatenate([state, np.zeros(max(self.padded_state_size - len(state), 0))])
        return " ".join(map(str, (np.searchsorted(_BIN_EDGES, padded, side="right") - 1).tolist()))


def read_tokenizer(path: Path) -> "SentencePieceProcessor":
    """From a SentencePiece model's file."""
    from sentencepiece import SentencePieceProcessor

    try:
        tokenizer = SentencePieceProcessor(model_file=str(path))
    except (OSError, RuntimeError) as error:
        raise CheckpointError(f"{path} is not a SentencePiece model, such as PaliGemma's tokenizer.model") from error
    if tokenizer.bos_id() < 0:
        raise CheckpointError(f"{path} has no token to begin a text, so it is not PaliGemma's tokenizer")
    return tokenizer


def check_vocabulary(tokenizer: "SentencePieceProcessor", vocabulary: int) -> None:
    """Another model's tokenizer would turn the prompt into nonsense."""
    sizes = f"the tokenizer has {tokenizer.vocab_size()} tokens and the weights have {vocabulary}"
    if tokenizer.vocab_size() > vocabulary:
        raise CheckpointError(f"{sizes}: they do not belong together")
    if tokenizer.vocab_size() < vocabulary:
        warn(f"{sizes}: check that they belong together")
