"""A small character-level transformer and its text, for the examples beside this file."""

from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

CONTEXT = 64  # Characters in a sequence.
BATCH = 16  # Sequences in a batch.


class Corpus(NamedTuple):
    """A text as character numbers, with its last tenth held out."""

    train: Tensor
    held_out: Tensor
    vocabulary: int  # The number of distinct characters.


def read_corpus(path: Path | None) -> Corpus:
    """Reads a UTF-8 file or, given None, the language reference that comes with Python."""
    try:
        text = path.read_text(encoding="utf-8-sig") if path else "\n".join(topics.values())
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"cannot read {path} as UTF-8 text: {error}") from None
    if len(text) < 20 * CONTEXT:
        raise SystemExit(f"{path} has {len(text)} characters; training needs {20 * CONTEXT}")
    numbers = {character: i for i, character in enumerate(sorted(set(text)))}
    tokens = torch.tensor([numbers[character] for character in text])
    cut = len(tokens) * 9 // 10
    return Corpus(tokens[:cut], tokens[cut:], len(numbers))


def batches(tokens: Tensor, count: int, seed: int, size: int = BATCH) -> Iterator[Tensor]:
    """Yields random windows of the text, each with one extra character as the last target."""
    generator = torch.Generator().manual_seed(seed)
    windows = tokens.unfold(0, CONTEXT + 1, 1)
    for _ in range(count):
        yield windows[torch.randint(len(windows), (size,), generator=generator)]


class Transformer(nn.Module):
    """A decoder with learned positions, and layer norm before each sublayer."""

    def __init__(self, vocabulary: int, width: int, depth: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Parameter(torch.randn(CONTEXT, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(
                width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True
            )
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, batch: Tensor) -> Tensor:
        """The loss of predicting each character of a batch from those before it."""
        x = self.tokens(batch[:, :-1]) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, dtype=x.dtype)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return functional.cross_entropy(self.head(x).float().flatten(0, 1), batch[:, 1:].flatten())

    @torch.no_grad()
    def held_out_loss(self, corpus: Corpus, count: int) -> float:
        """The mean loss on `count` held-out batches, which are the same in every call."""
        return sum(float(self(batch)) for batch in batches(corpus.held_out, count, 0)) / count
