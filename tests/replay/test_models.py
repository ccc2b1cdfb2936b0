"""Models and loops that others wrote."""

import pytest
import torch
import transformers
from torch import nn, optim
from torch.nn import functional
from torch.optim import swa_utils

from tests import models
from tests.replay.twins import WARM_UP, Pair, Training, Twins, batch, pair_of, replays, warned
from tests.support import assert_same, count


def descent(parameters):
    return optim.SGD(parameters, 0.05, momentum=0.9)


class WithOwnLoss(Training):
    def loss(self, inputs):
        return self.model(**inputs)["loss"]


def small_resnet():
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[1], hidden_sizes=[8], embedding_size=4, num_labels=10
    )
    return transformers.ResNetForImageClassification(config)


CASES = models.CASES | {
    "gpt2": models.Case(lambda: models.gpt2(layers=1), models.text),
    "resnet18": models.Case(small_resnet, lambda: models.images(side=16)),
}


@pytest.mark.parametrize("name", CASES)
def test_transformers_train(name):
    case = CASES[name]
    twins = Twins(descent, case.model(), WithOwnLoss, lambda: (case.batch(),), atol=1e-4)
    twins.warm_up().check_state()


def test_a_mask_without_padding_and_one_with_it_alternate():
    twins = Twins(model=models.llama().eval())
    pair = Pair(
        *(lambda inputs, model=each.model: model(**inputs, use_cache=False) for each in twins.both),
        **twins.tolerances,
    )
    with torch.no_grad(), warned():
        for turn in range(10):
            inputs = models.padded_text()
            if turn % 2:
                inputs["attention_mask"].fill_(1)
            assert type(pair(inputs)).__name__ == "CausalLMOutputWithPast"
    assert count("ReplayedCall") >= 4


@pytest.mark.parametrize("is_static", [False, True], ids=["growing", "static"])
def test_decoding_with_a_cache(is_static):
    def make(device):
        model = models.llama().eval().to(device)
        cache = transformers.DynamicCache(config=model.config)
        if is_static:
            cache = transformers.StaticCache(model.config, max_cache_len=16)
        return torch.no_grad()(lambda tokens: model(tokens, past_key_values=cache).logits)

    pair = pair_of(make, inputs=lambda: (models.text(1, 1)["input_ids"],), rtol=1e-4, atol=1e-5)
    with warned():
        pair.run(9)
    assert (count("ReplayedCall") > 0) == is_static


def test_adapters_are_trained_and_switched_off():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["layers.0"], init_lora_weights=False)
    model = peft.get_peft_model(models.Mlp(), config)
    twins = Twins(descent, model, WithOwnLoss, lambda: (models.features(),)).warm_up()
    evaluate = Pair(twins.theirs.loss, twins.mine.loss, twins.inputs, **twins.tolerances)
    with torch.no_grad():
        evaluate.warm_up()
        with twins.theirs.model.disable_adapter(), twins.mine.model.disable_adapter():
            evaluate.settle()
    twins.settle()
    twins.check_state()


LAYERS = {
    "lstm": lambda: nn.LSTM(4, 3, num_layers=2),
    "gru": lambda: nn.GRU(4, 3, bidirectional=True),
    "encoder": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 3)),
    "parametrized": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_pytorchs_layers_train(name):
    class Fitting(Training):
        def loss(self, x, _):
            result = self.model(x[:3])
            return (result[0] if isinstance(result, tuple) else result).sin().mean()

    Twins(descent, LAYERS[name](), Fitting).warm_up().check_state()


def test_q_learning_with_a_target_network():
    class Learning(Training):
        def __init__(self, model, make_optimizer, device):
            super().__init__(model, make_optimizer, device)
            self.target = Training(model, make_optimizer, device).model

        def step(self, states, actions, rate):
            with torch.no_grad():
                goal = states[:, 0] + 0.9 * self.target(states.flip(0)).max(1).values
            loss = functional.smooth_l1_loss(
                self.model(states).gather(1, actions[:, None])[:, 0], goal
            )
            self.optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_value_(self.model.parameters(), 0.1)
            self.optimizer.step()
            for slow, fast in zip(self.target.parameters(), self.model.parameters(), strict=True):
                slow.data.copy_(rate * fast.data + (1 - rate) * slow.data)
            return {"loss": loss}

    twins = Twins(kind=Learning)
    with replays(8 - WARM_UP):
        for turn in range(8):
            twins(*batch(), 0.5 / (turn + 1))
    twins.check_state()
    assert_same(twins.mine.target.state_dict(), twins.theirs.target.state_dict())


def test_an_average_of_the_weights_is_kept_inside():
    class Averaging(Training):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            update = swa_utils.get_ema_multi_avg_fn(0.5)
            self.average = swa_utils.AveragedModel(self.model, multi_avg_fn=update)

        def step(self, x, y):
            loss = super().step(x, y)
            self.average.update_parameters(self.model)
            return loss

    twins = Twins(kind=Averaging)
    with warned():
        twins.run(7)
    assert_same(twins.mine.average.state_dict(), twins.theirs.average.state_dict())


def test_a_metric_is_updated_inside_and_reset_outside(device):
    import torchmetrics

    metrics = [torchmetrics.MeanSquaredError().to(each) for each in ("cpu", device)]
    pair = Pair(*(lambda x, metric=each: metric.update(x, x.sin()) for each in metrics))
    with warned():
        for _ in range(3):
            for _ in range(4):
                pair.run(2)
                assert_same(metrics[1].compute(), metrics[0].compute())
            for each in metrics:
                each.reset()
    assert count("ReplayedCall") > 0
