"""A small GPT over bytes, and lines of Python's own manual to train it on."""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import nn

CONTEXT = 64
PADDING = -100


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a small GPT.")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--output", type=Path, default=Path("gpt.pt"))
    parser.add_argument("--float64", action="store_true", help="to compare runs closely")
    options = parser.parse_args()
    torch.set_default_dtype(torch.float64 if options.float64 else torch.float32)
    return options


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(mixed.transpose(1, 2).flatten(2))
        return torch.add(x, self.mlp(x))


class GPT(nn.Module):
    def __init__(self, width: int = 32, layers: int = 2, heads: int = 2) -> None:
        super().__init__()
        self.tokens = nn.Embedding(256, width)
        self.places = nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """The mean loss over the tokens that are not padding."""
        inputs, targets = text[:, :-1].clamp(min=0), text[:, 1:]
        x = self.tokens(inputs) + self.places(torch.arange(inputs.shape[1], device=text.device))
        logits = self.head(self.blocks(x))
        return nn.functional.cross_entropy(logits.mT, targets, ignore_index=PADDING)

    def initialise(self) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Linear | nn.Embedding | nn.LayerNorm):
                layer.reset_parameters()


def count_targets(text: torch.Tensor) -> int:
    return int((text[:, 1:] != PADDING).sum())


def pad(lines: list[torch.Tensor]) -> torch.Tensor:
    return nn.utils.rnn.pad_sequence(lines, batch_first=True, padding_value=PADDING)


def documents() -> list[bytes]:
    return [text.encode() for text in topics.values()]


def load_lines() -> tuple[Any, torch.Tensor]:
    """Lines to train on, and a padded batch of others to validate on."""
    lines = dict.fromkeys(line.strip() for text in documents() for line in text.splitlines())
    tensors = [torch.tensor(list(line[:CONTEXT])) for line in lines if len(line) > 1]
    return tensors[64:], pad(tensors[:64])


def schedule(optimizer: torch.optim.Optimizer, steps: int) -> torch.optim.lr_scheduler.LambdaLR:
    """A linear warm-up, then a cosine."""
    return torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 10, (1 + math.cos(math.pi * step / steps)) / 2)
    )
