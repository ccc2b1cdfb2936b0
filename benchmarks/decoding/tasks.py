"""What both sides do, in llama-bench's terms."""

from dataclasses import dataclass

from benchmarks.pretrained import Checkpoint

SMOLLM2 = Checkpoint("SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M")
# Bits of a weight, and llama.cpp's format of that width.
WIDTHS = {16: "F16", 8: "Q8_0", 4: "Q4_0"}


@dataclass(frozen=True)
class Task:
    prompt_tokens: int
    new_tokens: int
    # In a turn.
    repeats: int
    # Targets for Kiln's speed over llama.cpp's.
    least: float
    least_mean: float | None = None

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.new_tokens


TASKS = {
    "decoding": Task(0, 128, repeats=1, least=0.9, least_mean=1.0),
    "prompt": Task(256, 0, repeats=3, least=1.0),
}
