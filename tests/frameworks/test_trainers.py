"""Training loops that a library runs, each against the same run on the CPU."""

import importlib

import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch.utils.data import DataLoader

from tests import models
from tests.support import assert_identical, assert_same, count

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def samples(batch):
    return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]


def make_trainer(folder, dropout=0.0, **options):
    torch.manual_seed(0)
    model, data = models.gpt2(dropout=dropout), samples(models.text(rows=16))
    settings = {
        "max_steps": 6,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "eval_strategy": "steps",
        "eval_steps": 3,
        "save_steps": 1,
        "optim": "sgd",
        "learning_rate": 0.1,
    }
    arguments = transformers.TrainingArguments(folder, disable_tqdm=True, **settings | options)
    return transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:5])


def trained(folder, resume_from=None, **options):
    trainer = make_trainer(folder, **options)
    trainer.train(resume_from)
    assert trainer.model.device.type == ("cpu" if options.get("use_cpu") else "kiln")
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    return torch.tensor(losses), trainer.model.state_dict()


def test_trainer_trains_and_evaluates(tmp_path):
    expected = trained(tmp_path / "cpu", use_cpu=True)
    assert count("RecordedOp") == 0
    assert len(expected[0]) == 2
    assert_same(trained(tmp_path / "kiln"), expected, **CLOSE)


@pytest.mark.parametrize("step", [3, 4], ids=["within an epoch", "after an epoch"])
def test_trainer_resumes_exactly_with_dropout(tmp_path, step):
    options = {"dropout": 0.3, "optim": "adamw_torch_fused", "learning_rate": 0.01}
    _, whole = trained(tmp_path / "whole", **options)
    _, resumed = trained(tmp_path / "rest", str(tmp_path / f"whole/checkpoint-{step}"), **options)
    assert_identical(resumed, {name: value.cpu() for name, value in whole.items()})


def test_trainer_draws_other_masks_in_each_step(tmp_path):
    trainer, masks = make_trainer(tmp_path, dropout=0.5, eval_strategy="no"), set()
    trainer.model.transformer.drop.register_forward_hook(
        lambda module, inputs, output: masks.add(str(output.eq(0).tolist()))
    )
    trainer.train()
    assert len(masks) == 12


def test_trainer_takes_bf16(tmp_path):
    trainer, dtypes = make_trainer(tmp_path, bf16=True), set()
    trainer.model.lm_head.register_forward_hook(lambda _, inputs, output: dtypes.add(output.dtype))
    loss = trainer.train().training_loss
    assert dtypes == {torch.bfloat16}
    expected = make_trainer(tmp_path, bf16=True, use_cpu=True).train().training_loss
    assert loss == pytest.approx(expected, rel=1e-2)


def test_accelerate_takes_the_device_and_resumes(tmp_path):
    def run(cpu):
        AcceleratorState._reset_state(reset_partial_state=True)
        torch.manual_seed(0)
        accelerator, model = Accelerator(cpu=cpu, gradient_accumulation_steps=2), models.Mlp()
        model, optimizer, batches = accelerator.prepare(
            model, torch.optim.Adam(model.parameters()), DataLoader(samples(models.features(16)), 4)
        )
        assert accelerator.device.type == ("cpu" if cpu else "kiln")

        def epoch():
            for batch in batches:
                with accelerator.accumulate(model):
                    accelerator.backward(model(**batch)["loss"])
                    optimizer.step()
                    optimizer.zero_grad()

        epoch()
        accelerator.save_state(tmp_path)
        epoch()
        accelerator.load_state(tmp_path)
        epoch()
        return model.state_dict()

    assert_same(run(cpu=False), run(cpu=True), **CLOSE)


@pytest.mark.filterwarnings("ignore:.*does not have many workers")
@pytest.mark.parametrize(
    ("package", "precision", "dtype", "tolerance"),
    [
        ("lightning", "32-true", torch.float32, 1e-5),
        ("pytorch_lightning", "bf16-mixed", torch.bfloat16, 1e-2),
    ],
)
def test_lightning(tmp_path, package, precision, dtype, tolerance):
    lightning = importlib.import_module(package)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model, self.seen = models.Mlp(), set()

        def training_step(self, batch):
            scores = self.model.layers(batch["features"])
            self.seen.add((scores.device.type, scores.dtype))
            return torch.nn.functional.cross_entropy(scores, batch["labels"])

        def validation_step(self, batch):
            self.log("loss", self.model(**batch)["loss"])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    def run(device, strategy):
        torch.manual_seed(0)
        batches, checkpoint = DataLoader(samples(models.features(16)), 4), None
        for epochs in (1, 2):
            module = Module()
            trainer = lightning.Trainer(
                strategy=strategy,
                precision=precision,
                max_epochs=epochs,
                logger=False,
                default_root_dir=tmp_path / device,
            )
            trainer.fit(module, batches, batches, ckpt_path=checkpoint)
            checkpoint = trainer.checkpoint_callback.best_model_path
            assert module.seen == {(device, dtype)}
        return trainer.callback_metrics["loss"].cpu(), module.state_dict()

    assert_same(run("kiln", "kiln"), run("cpu", "auto"), rtol=tolerance, atol=tolerance)
