"""A small GPT in plain torch.nn. Nothing here knows about Kiln."""

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query_key_value = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.projection = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 4 * width),
            nn.GELU(approximate="tanh"),
            nn.Linear(4 * width, width),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        batch, length, width = x.shape
        packed = self.query_key_value(x).view(batch, length, 3 * self.heads, -1).transpose(1, 2)
        query, key, value = packed.chunk(3, dim=1)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.projection(attended.transpose(1, 2).reshape(batch, length, width))
        output: torch.Tensor = x + self.feed_forward(x)
        return output


class GPT(nn.Module):
    def __init__(self, vocabulary: int, context: int, width: int, heads: int, layers: int) -> None:
        super().__init__()
        self.context = context
        self.token_embedding = nn.Embedding(vocabulary, width)
        self.position_embedding = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocabulary))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        embedded = self.token_embedding(tokens) + self.position_embedding(positions)
        logits: torch.Tensor = self.head(self.blocks(embedded))
        return logits

    @torch.no_grad()
    def sample(self, prompt: list[int], count: int, temperature: float) -> list[int]:
        """The prompt, followed by `count` tokens drawn one at a time."""
        device = self.token_embedding.weight.device
        tokens = list(prompt)
        for _ in range(count):
            logits = self(torch.tensor([tokens[-self.context :]]).to(device))[0, -1]
            probabilities = (logits / temperature).softmax(dim=0).cpu()
            tokens.append(int(torch.multinomial(probabilities, 1)))
        return tokens
