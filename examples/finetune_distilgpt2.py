"""Fine-tunes distilgpt2 on a text file, on the kiln device, and samples from it.

An ordinary PyTorch script: apart from finding the default text, all that it asks of Kiln is
`torch_kiln.device()`. It needs transformers, and downloads the model (350 MB) on first use.
"""

import argparse
import codecs
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import torch_kiln

MODEL = "distilbert/distilgpt2"
DEMO_TEXT = Path(torch_kiln.__file__).parent / "_demo" / "text.txt"
BATCH = 4
WINDOW = 64
SAMPLE_TOKENS = 60
# UTF-32 comes first because its little-endian mark starts with UTF-16's.
ENCODING_BY_MARK = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


def read_text(path: Path) -> str:
    """The file's text without a byte-order mark, and with plain newlines."""
    try:
        data = path.read_bytes()
        marked = (name for marks, name in ENCODING_BY_MARK.items() if data.startswith(marks))
        text = data.decode(next(marked, "utf-8-sig"))
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        sys.exit(f"{path} is not {error.encoding} text: {error.reason} at byte {error.start}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def fine_tune(model: PreTrainedModel, tokens: torch.Tensor, steps: int) -> None:
    windows = tokens.unfold(0, WINDOW, 1)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    model.train()
    for step in range(1, steps + 1):
        batch = windows[torch.randint(len(windows), (BATCH,))].to(model.device)
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}/{steps}: loss {loss.item():.3f}", flush=True)
    model.eval()


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "text", nargs="?", type=Path, default=DEMO_TEXT, help="a text file (default: the demo's)"
    )
    parser.add_argument("--steps", type=int, default=30, help="default: %(default)s")
    parser.add_argument("--prompt", default="In the morning", help="default: %(default)r")
    arguments = parser.parse_args(argv)
    if arguments.steps < 0:
        parser.error("--steps must not be negative")
    return arguments


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    text = read_text(arguments.text)

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    # Without verbose=False it warns that the model cannot take the whole text at once.
    tokens = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < WINDOW:
        sys.exit(f"{arguments.text} is too short: it has {len(tokens)} tokens and needs {WINDOW}")
    prompt = tokenizer(arguments.prompt, return_tensors="pt", verbose=False)
    prompt_length = prompt.input_ids.shape[1]
    longest_prompt = tokenizer.model_max_length - SAMPLE_TOKENS
    if not 1 <= prompt_length <= longest_prompt:
        sys.exit(f"--prompt has {prompt_length} tokens and needs 1 to {longest_prompt}")

    device = torch_kiln.device()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(device)
    print(f"Fine-tuning {MODEL} on {model.device} with {len(tokens):,} tokens.", flush=True)
    fine_tune(model, tokens, arguments.steps)

    sample = model.generate(
        **prompt.to(device),
        max_new_tokens=SAMPLE_TOKENS,
        do_sample=True,
        temperature=0.8,
        no_repeat_ngram_size=3,  # so small a model can get stuck on blank lines
        pad_token_id=tokenizer.eos_token_id,
    )
    print(f"\n{tokenizer.decode(sample[0].tolist(), skip_special_tokens=True)}")


if __name__ == "__main__":
    main()
