"""Draws the products that real models bring: their linear layers, those layers' two gradients, and attention."""

import random
from collections.abc import Iterator
from typing import NamedTuple

MOST_MULTIPLICATIONS = 3e11
MOST_ELEMENTS = 4e8


class Model(NamedTuple):
    hidden: int
    inner: int
    heads: int
    key_heads: int
    head: int
    vocabulary: int
    is_gated: bool = True

    def layers(self) -> list[tuple[int, int]]:
        """The features in and out of each, with the projections that share an input both apart and joined."""
        hidden, queries, keys = self.hidden, self.heads * self.head, self.key_heads * self.head
        widths = (queries, keys, queries + 2 * keys, self.inner, self.inner * (1 + self.is_gated), self.vocabulary)
        return [*((hidden, width) for width in widths), (queries, hidden), (self.inner, hidden)]


MODELS = {
    "GPT-2": Model(768, 3072, 12, 12, 64, 50257, is_gated=False),
    "GPT-2 large": Model(1280, 5120, 20, 20, 64, 50257, is_gated=False),
    "BERT large": Model(1024, 4096, 16, 16, 64, 30522, is_gated=False),
    "SmolLM2-135M": Model(576, 1536, 9, 3, 64, 49152),
    "Qwen3-0.6B": Model(1024, 3072, 16, 8, 128, 151936),
    "Qwen2.5-1.5B": Model(1536, 8960, 12, 2, 128, 151936),
    "Llama-3.2-1B": Model(2048, 8192, 32, 8, 64, 128256),
    "Gemma-2-2B": Model(2304, 9216, 8, 4, 256, 256000),
    "gpt-oss-20b": Model(2880, 2880, 64, 8, 64, 201088),
    "Phi-3-mini": Model(3072, 8192, 32, 32, 96, 32064),
    "Qwen2-7B": Model(3584, 18944, 28, 4, 128, 152064),
    "Llama-3-8B": Model(4096, 14336, 32, 8, 128, 128256),
    "Llama-2-13B": Model(5120, 13824, 40, 40, 128, 32000),
    "Llama-3-70B": Model(8192, 28672, 64, 8, 128, 128256),
}
SEQUENCES = (64, 77, 128, 197, 256, 257, 384, 512, 577, 1024)


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    # Of A and of B. A layer is "kk", the gradient of its input "kn", and that of its weight "mn".
    majors: str = "kk"
    batch: int = 1

    def name(self) -> str:
        batch = f"{self.batch} of " * (self.batch > 1)
        return f"{batch}{self.m}×{self.n}×{self.k}" + f" {self.majors}" * (self.majors != "kk")

    def is_aligned(self) -> bool:
        """Whether every contiguous axis of 16-bit tensors is a multiple of 16 bytes."""
        sizes = {"m": self.m, "n": self.n, "k": self.k}
        return all(sizes[axis] % 8 == 0 for axis in (*self.majors, "n"))


def draw_shapes(seed: int) -> Iterator[Shape]:
    """Tokens are spread evenly over their logarithm, and half of them are powers of two. No shape comes twice."""
    generator, seen = random.Random(seed), set()
    while True:
        model = generator.choice([*MODELS.values()])
        inputs, outputs = generator.choice(model.layers())
        kind = generator.choices(("layer", "input", "weight", "attention"), (9, 5, 5, 1))[0]
        exponent = generator.uniform(0 if kind == "layer" else 6, 14)
        tokens = round(2**exponent) if generator.random() < 0.5 else 2 ** round(exponent)
        length = generator.choice(SEQUENCES)
        batch = model.heads * max(tokens // length, 1)
        scores, values = Shape(length, length, model.head, "kk", batch), Shape(length, model.head, length, "kn", batch)
        shape = {
            "layer": Shape(tokens, outputs, inputs),
            "input": Shape(tokens, inputs, outputs, "kn"),
            "weight": Shape(outputs, inputs, tokens, "mn"),
            "attention": generator.choice((scores, values)),
        }[kind]
        m, n, k, _, count = shape
        is_small = count * m * n * k <= MOST_MULTIPLICATIONS and count * max(m * n, m * k, n * k) <= MOST_ELEMENTS
        if is_small and shape not in seen:
            seen.add(shape)
            yield shape
