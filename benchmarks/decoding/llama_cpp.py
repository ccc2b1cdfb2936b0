"""Drives llama.cpp's own tools."""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from benchmarks.cache import cached
from benchmarks.decoding import perplexity
from benchmarks.decoding.tasks import SMOLLM2, Task

TOOLS = ("llama-bench", "llama-perplexity", "llama-quantize")
MODEL_FILES = ["*.json", "merges.txt", "model.safetensors"]
# Which is faster depends on the CPU and on the task, so all are timed.
SETTINGS = {"llama.cpp": ("--flash-attn", "off"), "llama.cpp-flash": ("--flash-attn", "on")}


class ToolError(Exception):
    pass


def run(*command: object) -> subprocess.CompletedProcess[str]:
    words = [*map(str, command)]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise ToolError(f"`{' '.join(words)}` ended with {done.returncode}:\n{done.stderr[-2000:]}")
    return done


@dataclass(frozen=True)
class Build:
    tools: Path
    source: Path

    @staticmethod
    def in_folder(text: str) -> "Build":
        """The type of an argument that names CMake's build folder."""
        folder = Path(text)
        for name in ("CMakeCache.txt", *(f"bin/{tool}" for tool in TOOLS)):
            if not (folder / name).is_file():
                raise argparse.ArgumentTypeError(f"{text!r} is not llama.cpp's build: no {name}")
        pattern = r"^(\w+):\w+=(.*)$"
        options = dict(re.findall(pattern, (folder / "CMakeCache.txt").read_text(), re.MULTILINE))
        if options.get("GGML_NATIVE") != "ON":
            raise argparse.ArgumentTypeError(
                f"{text!r} was not built for this CPU, and would be too slow: set GGML_NATIVE=ON"
            )
        return Build(folder / "bin", Path(options["CMAKE_HOME_DIRECTORY"]))

    def model(self, form: str) -> Path:
        def convert(path: Path) -> None:
            files = snapshot_download(SMOLLM2.repository, allow_patterns=MODEL_FILES)
            script = self.source / "convert_hf_to_gguf.py"
            run(sys.executable, script, files, "--outtype", "f16", "--outfile", path)

        def quantize(path: Path) -> None:
            run(self.tools / "llama-quantize", self.model("F16"), path, form)

        return cached(f"{SMOLLM2.name}-{form}.gguf", convert if form == "F16" else quantize)

    def seconds(self, form: str, setting: str, task: Task) -> list[float]:
        """By llama-bench's own clock, after its warm-up."""
        done = run(
            *(self.tools / "llama-bench", "--model", self.model(form), *SETTINGS[setting]),
            *("--n-prompt", task.prompt_tokens, "--n-gen", task.new_tokens),
            *("--threads", torch.get_num_threads(), "--repetitions", task.repeats),
            *("--offline", "--output", "json"),
        )
        (test,) = json.loads(done.stdout)
        return [nanoseconds / 1e9 for nanoseconds in test["samples_ns"]]

    def perplexity(self, form: str, chunks: int) -> float:
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
            print(perplexity.text(), end="", file=file, flush=True)
            done = run(
                *(self.tools / "llama-perplexity", "--model", self.model(form), "--offline"),
                *("--file", file.name, "--no-escape", "--threads", torch.get_num_threads()),
                *("--ctx-size", perplexity.CONTEXT, "--chunks", chunks),
            )
        if not (found := re.search(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)):
            raise ToolError(f"llama-perplexity gave no estimate:\n{done.stderr[-2000:]}")
        return float(found[1])
