import functools
import io
import re

import pytest
import torch

from examples import chat, finetune_distilgpt2
from torch_kiln import metrics


def test_fine_tunes_and_samples_on_the_device(capsys):
    metrics.clear_all()
    finetune_distilgpt2.main(["--steps", "2", "--prompt", "The potter said"])
    log, sample = capsys.readouterr().out.split("\n\n", 1)

    assert " on kiln" in log
    assert metrics.counter_value("KernelLaunch") > 0
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", log)]
    # The pretrained weights score about 3.3 on this text, and random ones 10.8.
    assert losses == pytest.approx([3.3, 3.3], abs=1.2)
    assert sample.startswith("The potter said")
    assert len(sample.split()) > 3


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        ("", "utf-8"),
        ("\ufeff", "utf-8"),
        ("\ufeff", "utf-16-le"),
        ("\ufeff", "utf-16-be"),
        ("\ufeff", "utf-32-le"),
    ],
)
def test_byte_order_marks_and_line_ends_do_not_reach_the_model(tmp_path, mark, encoding, newline):
    path = tmp_path / "text.txt"
    path.write_bytes(f"{mark}café{newline}clay{newline}".encode(encoding))
    assert finetune_distilgpt2.read_text(path) == "café\nclay\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"cannot read .*text\.txt: No such file"),
        ("café au lait".encode("latin-1"), r"text\.txt is not utf-8 text: .* at byte 3"),
        (b"", r"text\.txt is too short: it has 0 tokens and needs 64"),
        (b"one two three", r"text\.txt is too short: it has 3 tokens and needs 64"),
    ],
)
def test_unusable_file_is_explained(tmp_path, content, message):
    path = tmp_path / "text.txt"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        finetune_distilgpt2.main([str(path)])


@pytest.mark.parametrize("tokens", [0, 1000])
def test_prompt_that_the_model_cannot_take_is_explained(tokens):
    with pytest.raises(SystemExit, match=f"--prompt has {tokens} tokens and needs 1 to 964"):
        finetune_distilgpt2.main(["--prompt", " the" * tokens])


@pytest.mark.parametrize("bits", [16, 8])
def test_the_chat_remembers_its_last_turn(bits, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("What is the capital of France?\nAnd of Italy?\n"))
    chat.main(["--bits", str(bits), "--max-tokens", "7", "--temperature", "0"])
    answers = re.findall(r"> (.*)\n\[7 tokens", capsys.readouterr().out)

    assert answers == ["The capital of France is Paris.", "The capital of Italy is Rome."]
    assert metrics.counter_value("ReplayedCall") >= 18


def test_the_chat_in_four_bits_keeps_no_float_matrix(monkeypatch):
    # Quantizing all thirty layers takes a quarter of a minute.
    load = functools.partial(chat.AutoModelForCausalLM.from_pretrained, num_hidden_layers=1)
    monkeypatch.setattr(chat.AutoModelForCausalLM, "from_pretrained", load)
    model = chat.load(4)
    assert not any(type(each) is torch.nn.Parameter for each in model.parameters() if each.ndim > 1)

    tokenizer = chat.AutoTokenizer.from_pretrained(chat.MODEL)
    assert chat.Chat(model, tokenizer).answer("Hello", max_tokens=6, temperature=0.5) == 6
    assert metrics.counter_value("ReplayedCall") >= 5


@pytest.mark.parametrize(
    "option", [["--max-tokens", "0"], ["--temperature", "-1"], ["--bits", "3"]]
)
def test_an_impossible_option_of_the_chat_is_explained(option, capsys):
    with pytest.raises(SystemExit):
        chat.main(option)
    assert option[0] in capsys.readouterr().err.splitlines()[-1]
