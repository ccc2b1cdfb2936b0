import math
import re

import pytest
import torch
from torch.nn import functional

import torch_kiln
from tests.support import assert_identical, assert_same, count, fusion, unfused

N = 400_000
DRAWS = {
    "uniform": lambda x: torch.rand_like(x),
    "normal": lambda x: torch.randn_like(x),
    "bernoulli": lambda x: torch.empty_like(x).bernoulli_(0.3),
    "dropout": lambda x: functional.dropout(x, 0.3),
    "bernoulli of each": lambda x: torch.bernoulli(x * 0.3),
    "normal of each": lambda x: torch.normal(x, x * 2),
    "normal around": lambda x: torch.normal(x, 2.0),
    "normal spread": lambda x: torch.normal(1.0, x),
    "one category": lambda x: x.multinomial(1),
}
THROUGH_ATEN = {
    "randint": lambda x: torch.randint_like(x, 1000),
    "randperm": lambda x: torch.randperm(50, device=x.device),
    "multinomial": lambda x: x[0].multinomial(20),
    "exponential": lambda x: x.clone().exponential_(),
}


@pytest.fixture
def ones(device):
    return torch.ones(300, 401).to(device)


@pytest.mark.parametrize("name", DRAWS)
def test_common_draws_are_fused(name, ones):
    DRAWS[name](ones).cpu()
    assert unfused() == {}
    assert count("KernelLaunch") > 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", DRAWS | THROUGH_ATEN)
def test_the_stream_depends_only_on_the_seed(name, dtype, ones):
    draw, threads = (DRAWS | THROUGH_ATEN)[name], torch.get_num_threads()

    def run(seed=1, between=lambda: None):
        torch.manual_seed(seed)
        dropped = draw(ones.to(dtype))
        between()
        del dropped
        return draw(ones.to(dtype).t()).cpu()

    expected = run()
    assert_identical(run(between=torch_kiln.sync), expected)
    torch.set_num_threads(threads + 1)
    assert_identical(run(), expected)
    torch.set_num_threads(threads)
    with fusion(False):
        # ATen's logarithm and cosine round differently from the kernels', and a draw stays below 8.
        assert_same(run(), expected, rtol=0, atol=16 * torch.finfo(dtype).eps * ("normal" in name))
    assert not run(seed=2).equal(expected)


def test_generators_and_their_state(device):
    generator = torch.Generator("kiln").manual_seed(7)
    default_state = torch.kiln.get_rng_state()
    first = torch.rand(5, device=device, generator=generator)
    state = generator.get_state()
    second = torch.rand(5, device=device, generator=generator)
    assert default_state.equal(torch.kiln.get_rng_state())
    assert count("ExecuteComputation") == 0

    generator.set_state(state)
    assert torch.rand(5, device=device, generator=generator).equal(second)
    torch_kiln.manual_seed(7)
    assert torch.rand(5, device=device).equal(first)
    with torch.random.fork_rng():
        assert torch.rand(5, device=device).equal(second)
    assert torch.rand(5, device=device).equal(second)
    assert not first.equal(second)


def test_another_devices_state_is_refused():
    with pytest.raises(RuntimeError, match="state has 16 bytes"):
        torch.kiln.set_rng_state(torch.get_rng_state())


@pytest.mark.parametrize("draw", [lambda x: torch.bernoulli(x * 2), lambda x: torch.normal(x, -x)])
def test_impossible_parameters_raise(draw, ones):
    with pytest.raises(RuntimeError, match=r"p_in >= 0 && p_in <= 1|std >= 0"):
        draw(ones).cpu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("draw", "cdf"),
    [(torch.rand, lambda x: x), (torch.randn, torch.special.ndtr)],
    ids=["uniform", "normal"],
)
def test_kolmogorov_smirnov(draw, cdf, dtype, device):
    sample = draw(N, device=device, dtype=dtype).cpu().double().sort().values
    distance = (cdf(sample) - (torch.arange(N) + 0.5) / N).abs().max()
    # The critical value at a significance of 0.001.
    assert distance * math.sqrt(N) < 1.95


def test_neighbouring_elements_draws_and_seeds_are_independent(device):
    first, second = torch.rand(N, device=device), torch.rand(N, device=device)
    torch.manual_seed(1)
    of_next_seed = torch.rand(N, device=device)
    for other in (first.roll(1), first.roll(16), second, second.roll(1), of_next_seed):
        cells = ((first * 16).long() * 16 + (other * 16).long()).cpu().bincount(minlength=256)
        chi_square = ((cells - N / 256) ** 2 / (N / 256)).sum()
        # The 0.01% and 99.99% points for 255 degrees of freedom.
        assert 179 < chi_square < 348


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_category_is_drawn_by_its_weight(dtype, device):
    weights = torch.tensor([0, 8, 0.5, 0, 3, 0.03125, 1, 0], dtype=dtype)
    seen = weights.to(device).expand(N, -1).multinomial(1).cpu()[:, 0].bincount(minlength=8)
    expected = weights.double() / weights.double().sum() * N
    assert seen[weights == 0].sum() == 0
    # The 99.99% point for 4 degrees of freedom.
    assert ((seen - expected) ** 2 / expected)[weights > 0].sum() < 23.5


@pytest.mark.parametrize(
    "weights", [[1, -1.0], [1, math.inf], [math.nan, 1], [[1, 1], [0, 0.0]], [1, 2], [], [[[1.0]]]]
)
def test_weights_that_are_no_distribution_raise_eagers_error(weights, device):
    with pytest.raises(RuntimeError) as eager:
        torch.tensor(weights).multinomial(1)
    with pytest.raises(RuntimeError, match=re.escape(str(eager.value))):
        torch.tensor(weights, device=device).multinomial(1).cpu()


def test_dropout_keeps_its_share_and_its_gradient_has_the_same_mask(device):
    x = torch.ones(N, device=device, requires_grad=True)
    y = functional.dropout(x, 0.25)
    y.sum().backward()
    assert_identical(x.grad, y.detach().cpu())
    assert y.unique().tolist() == pytest.approx([0, 4 / 3])
    assert abs((y > 0).float().mean().item() - 0.75) < 4 * math.sqrt(0.75 * 0.25 / N)
