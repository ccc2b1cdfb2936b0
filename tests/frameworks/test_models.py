"""Libraries of models, each against the same run on the CPU."""

import copy

import diffusers
import peft
import pytest
import safetensors.torch
import timm.loss
import timm.optim
import torch
import transformers
from sentence_transformers import SentenceTransformer

from tests import models
from tests.support import assert_identical, assert_same, count, on

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def on_both(run, model, device):
    """What run(a copy of the model, its device) gives on the device, and on the CPU."""
    return [run(copy.deepcopy(model).to(each), each) for each in (device, "cpu")]


def fine_tuned(model, batch):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model.train()(**batch).loss.backward()
        optimizer.step()
    return model


def mixture_of_experts():
    config = transformers.MixtralConfig(
        vocab_size=models.VOCABULARY,
        num_hidden_layers=2,
        hidden_size=32,
        intermediate_size=48,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_local_experts=4,
        output_router_logits=True,
    )
    return transformers.MixtralForCausalLM(config)


def test_a_pipeline():
    def continued(device):
        generate = transformers.pipeline("text-generation", "distilbert/distilgpt2", device=device)
        assert generate.model.device.type == device
        return generate("The potter said", do_sample=False, max_new_tokens=8)

    assert continued("kiln") == continued("cpu")


@pytest.mark.parametrize("device_map", [None, "kiln"])
def test_a_saved_model_loads_trains_and_saves(tmp_path, device, device_map):
    models.llama().save_pretrained(tmp_path / "start")
    load, batch = transformers.AutoModelForCausalLM.from_pretrained, models.text()
    model = load(tmp_path / "start", device_map=device_map).to(device)
    fine_tuned(model, on(device, batch)).eval().save_pretrained(tmp_path / "end")
    assert_identical(model.state_dict(), load(tmp_path / "end").state_dict())
    expected = fine_tuned(load(tmp_path / "start"), batch)
    assert_same(model.state_dict(), expected.state_dict(), **CLOSE)


def test_beam_search(device):
    batch = models.padded_text()
    del batch["labels"]

    def search(model, device):
        return model.generate(**on(device, batch), num_beams=3, max_new_tokens=8)

    assert_identical(*on_both(search, models.llama().eval(), device))


def test_sampling_draws_from_the_cpus_distribution(device):
    prompts = models.text(rows=1)["input_ids"].expand(2000, -1)[:, :2]

    def sample(model, device):
        torch.manual_seed(1)
        options = {"do_sample": True, "top_k": 8, "top_p": 0.7, "temperature": 0.1}
        tokens = model.generate(prompts.to(device), max_new_tokens=2, **options).cpu()
        return tokens[:, 2].bincount(minlength=models.VOCABULARY) / len(prompts)

    actual, expected = on_both(sample, models.llama().eval(), device)
    assert expected.count_nonzero() > 1
    assert_identical(actual > 0, expected > 0)
    # Four standard deviations of a difference between two such shares.
    assert_same(actual, expected, rtol=0, atol=0.064)


def test_a_mixture_of_experts(device):
    batch = models.padded_text()

    def run(model, device):
        return fine_tuned(model, on(device, batch)).state_dict()

    assert_same(*on_both(run, mixture_of_experts(), device), **CLOSE)


def test_lora_trains_saves_and_merges(tmp_path, device):
    base, batch = models.llama(), models.text()
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)

    def run(model, device):
        fine_tuned(model, on(device, batch)).save_pretrained(tmp_path)
        loaded = peft.PeftModel.from_pretrained(copy.deepcopy(base).to(device), tmp_path)
        return loaded.merge_and_unload().state_dict()

    adapted = peft.get_peft_model(copy.deepcopy(base), config)
    actual, expected = on_both(run, adapted, device)
    assert_same(actual, expected, **CLOSE)
    name = "model.layers.0.self_attn.v_proj.weight"
    assert not torch.equal(expected[name], base.state_dict()[name])


def test_safetensors_loads_onto_the_device(tmp_path, device):
    tensors = {"a": torch.randn(3, 2), "b": torch.arange(4)}
    safetensors.torch.save_file(on(device, tensors), tmp_path / "file")
    loaded = safetensors.torch.load_file(tmp_path / "file", device="kiln")
    assert {each.device for each in loaded.values()} == {device}
    assert_identical({name: each * 1 for name, each in loaded.items()}, tensors)


def test_sentence_transformers():
    sentences = ["The kiln is hot.", "Clay", "A potter fires her bowls overnight."]
    actual, expected = (
        SentenceTransformer(ENCODER, device=each).encode(sentences, convert_to_tensor=True)
        for each in ("kiln", "cpu")
    )
    assert actual.device.type == "kiln"
    assert_same(actual, expected, **CLOSE)


@pytest.mark.parametrize("name", ["test_efficientnet", "test_vit", "test_convnext"])
def test_timm(device, name):
    images, labels = torch.randn(4, 3, 160, 160), torch.randint(10, (4,))

    def run(model, device):
        optimizer = timm.optim.create_optimizer_v2(model, "sgd", lr=0.01)
        loss = timm.loss.LabelSmoothingCrossEntropy()(model(images.to(device)), labels.to(device))
        loss.backward()
        optimizer.step()
        return loss.detach(), model.state_dict()

    assert_same(*on_both(run, timm.create_model(name, num_classes=10), device), **CLOSE)


def test_diffusers_samples_and_compiles_nothing_for_later_steps(device):
    network = diffusers.UNet2DModel(
        sample_size=16,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
    )

    def sample(model, device, steps=3):
        pipeline = diffusers.DDPMPipeline(model, diffusers.DDPMScheduler()).to(device)
        noise = torch.Generator().manual_seed(0)
        images = pipeline(2, noise, num_inference_steps=steps, output_type="np").images
        return torch.from_numpy(images)

    assert_same(*on_both(sample, network, device), rtol=1e-4, atol=1e-4)
    compiled = count("KernelCompile")
    sample(network, device, steps=5)
    assert count("KernelCompile") == compiled
