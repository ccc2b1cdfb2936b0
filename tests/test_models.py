"""Unmodified models against eager, with no sync() anywhere."""

import copy

import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves

from tests import models
from tests.support import assert_identical, assert_same, count, on, unfused
from torch_kiln import metrics


def train(model, optimizer, batches):
    """Each step's loss and gradients, and the final weights and buffers."""
    history = []
    for batch in batches:
        optimizer.zero_grad()
        loss = model(**batch)["loss"]
        loss.backward()
        optimizer.step()
        history.append((loss, {name: p.grad for name, p in model.named_parameters()}))
    return history, model.state_dict()


def compare_training(case, device, make_optimizer, dtype, **tolerances):
    def cast(batch):
        return {name: x.to(dtype) if x.is_floating_point() else x for name, x in batch.items()}

    model = case.model().to(dtype)
    moved = copy.deepcopy(model).to(device)
    batches = [cast(case.batch()) for _ in range(4)]
    expected = train(model, make_optimizer(model.parameters()), batches)
    actual = train(moved, make_optimizer(moved.parameters()), on(device, batches))
    assert_same(actual, expected, **tolerances)
    assert count("KernelLaunch") > 0
    assert count("ShapeProbe") == 0


@pytest.mark.parametrize("name", ["gpt2", "bert", "llama", "mlp"])
def test_training_matches_eager(name, device):
    def sgd(parameters):
        return torch.optim.SGD(parameters, lr=0.02, momentum=0.9)

    compare_training(models.CASES[name], device, sgd, torch.float32)


# Adam turns the rounding error in a gradient that should be zero into a whole step, and one ReLU
# that rounds to the other side of zero changes a ResNet's gradients. Neither happens in float64.
@pytest.mark.parametrize("name", models.CASES)
def test_training_with_adam_matches_eager(name, device):
    def adam(parameters):
        return torch.optim.AdamW(parameters, lr=1e-3, eps=1e-5)

    # Llama's norms and every language model's loss compute in float32, whatever the weights are.
    compare_training(models.CASES[name], device, adam, torch.float64, rtol=1e-5, atol=1e-5)


def test_resnet_trains_in_float32_as_accurately_as_eager(device):
    """In float64 ATen runs the convolutions. With a smooth activation no rounding flips a unit, so
    the two float32 runs can be held against the float64 one."""
    model, batches = models.resnet18("silu"), [models.images() for _ in range(2)]

    def run(place, dtype):
        moved = copy.deepcopy(model).to(place, dtype)
        pixels = [{"pixel_values": batch["pixel_values"].to(dtype)} for batch in batches]
        cast = on(place, list(map(dict.__or__, batches, pixels)))
        results = train(moved, torch.optim.SGD(moved.parameters(), lr=1e-3, momentum=0.9), cast)
        return [each.detach().cpu().double() for each in tree_leaves(results)]

    exact, eager, own = (
        run("cpu", torch.float64),
        run("cpu", torch.float32),
        run(device, torch.float32),
    )
    for truth, eagers, mine in zip(exact, eager, own, strict=True):
        assert (mine - truth).norm() <= max(2 * (eagers - truth).norm(), 2**-17 * truth.norm())
    assert count("WinogradConvolution") > 0 < count("WinogradFilterGradient")
    assert not unfused().keys() & {"convolution", "convolution_backward"}


@pytest.mark.parametrize("name", models.CASES)
def test_inference_matches_eager(name, device):
    model, batch = models.CASES[name].model().eval(), models.CASES[name].batch()
    with torch.no_grad():
        expected = model(**batch)
        actual = model.to(device)(**on(device, batch))
    for key in expected.keys() & {"loss", "logits"}:
        assert_same(actual[key], expected[key])


@pytest.mark.parametrize("make_model", [models.gpt2, models.llama])
def test_generate_gives_eagers_tokens(make_model, device):
    model = make_model().eval()
    prompt = {
        "input_ids": models.text(2, 5)["input_ids"],
        "attention_mask": torch.ones(2, 5).long(),
    }
    options = {"max_new_tokens": 20, "do_sample": False, "pad_token_id": 0}
    expected = model.generate(**prompt, **options)
    assert_identical(model.to(device).generate(**on(device, prompt), **options), expected)
    assert count("KernelLaunch") > 0
    assert count("ShapeProbe") == 0


def test_pretrained_distilgpt2_generates_eagers_tokens(device):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    prompt = tokenizer("The potter opened the kiln and", return_tensors="pt")
    options = {"max_new_tokens": 40, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    expected = model.generate(**prompt, **options)
    assert_identical(model.to(device).generate(**prompt.to(device), **options), expected)
    assert count("KernelLaunch") > 0


def test_gpt2_step_leaves_nothing_to_aten(device):
    model = models.gpt2(3).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    batches = on(device, [models.text() for _ in range(3)])
    train(model, optimizer, batches[:2])
    metrics.clear_all()
    train(model, optimizer, batches[2:])
    assert not unfused()
    assert count("KernelCompile") == count("PlanBuild") == count("UncachedCompile") == 0
