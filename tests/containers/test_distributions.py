import threading

import mpmath
import pytest
import torch
from torch import distributions as D

import torch_kiln
from tests.containers.samples import leaf
from tests.support import assert_same, count, on, unfused
from torch_kiln.containers import StraightThroughOneHot, TanhNormal, TensorDict, TensorDistribution

BATCH = (4, 3)


def positive(*names):
    return lambda: {name: leaf(*BATCH) for name in names}


def logits(**more):
    return lambda: {"logits": leaf(*BATCH, 5), **more}


def covariance():
    factor = leaf(3, 2, 2)
    return factor @ factor.mT + torch.eye(2)


ELEMENTWISE = {
    D.Normal: lambda: {"loc": leaf(4, 1), "scale": leaf(3)},
    D.Laplace: lambda: {"loc": leaf(*BATCH), "scale": 2},
    D.Uniform: lambda: {"low": -leaf(*BATCH), "high": 2.0},
    D.Bernoulli: positive("logits"),
    D.Beta: positive("concentration1", "concentration0"),
    D.Categorical: lambda: {"probs": leaf(*BATCH, 5)},
    D.Cauchy: positive("loc", "scale"),
    D.Chi2: positive("df"),
    D.Dirichlet: lambda: {"concentration": leaf(*BATCH, 5)},
    D.Exponential: positive("rate"),
    D.Gamma: positive("concentration", "rate"),
    D.Gumbel: positive("loc", "scale"),
    D.HalfNormal: positive("scale"),
    D.LogNormal: positive("loc", "scale"),
    D.OneHotCategorical: logits(),
    D.OneHotCategoricalStraightThrough: logits(),
    D.Poisson: positive("rate"),
    D.RelaxedOneHotCategorical: logits(temperature=0.7),
    D.StudentT: positive("df", "loc", "scale"),
    StraightThroughOneHot: logits(),
    TanhNormal: positive("loc", "scale"),
}
# PyTorch's own formulas for these read a count, or the status of a factorization.
FAMILIES = ELEMENTWISE | {
    D.Binomial: lambda: {"total_count": 7, "probs": leaf(*BATCH) / 2},
    D.Multinomial: logits(total_count=6),
    D.MultivariateNormal: lambda: {"loc": leaf(*BATCH, 2), "covariance_matrix": covariance()},
    D.LowRankMultivariateNormal: lambda: {
        "loc": leaf(*BATCH, 2),
        "cov_factor": leaf(2, 1),
        "cov_diag": leaf(3, 2),
    },
}


def name_of(family):
    return family.__name__


def answers(p, q, value):
    """All that the family implements, and draws nothing."""
    questions = {
        "log_prob": lambda: p.log_prob(value),
        "entropy": p.entropy,
        "kl": lambda: D.kl_divergence(p, q),
        "mean": lambda: p.mean,
    }
    found = {}
    for name, question in questions.items():
        try:
            found[name] = question()
        except NotImplementedError:
            assert name != "log_prob"
    return found


def plain(family, parameters, event_dims=0):
    if "temperature" in parameters:
        temperature = torch.tensor(parameters["temperature"], dtype=torch.float64)
        parameters = parameters | {"temperature": temperature}
    return D.Independent(family(**parameters), event_dims) if event_dims else family(**parameters)


@pytest.mark.parametrize("event_dims", [0, 1])
@pytest.mark.parametrize("family", FAMILIES, ids=name_of)
def test_equals_the_plain_distribution(family, event_dims):
    first, second = FAMILIES[family](), FAMILIES[family]()
    sources = [each.requires_grad_() for each in first.values() if isinstance(each, torch.Tensor)]
    p, q = (TensorDistribution(family, event_dims=event_dims, **each) for each in (first, second))
    plain_p, plain_q = plain(family, first, event_dims), plain(family, second, event_dims)
    assert p.shape == plain_p.batch_shape

    for name in ("sample", "rsample")[: 1 + plain_p.has_rsample]:
        draws = []
        for each in (p, plain_p):
            torch.manual_seed(1)
            draws.append(getattr(each, name)((2,)))
        torch.testing.assert_close(*draws)
        assert draws[0].requires_grad == (name == "rsample")

    value = plain_p.sample()
    expected = answers(plain_p, plain_q, value)
    # Reordered as a container, which must reorder the answers.
    order = torch.tensor([2, 0, 3, 1])
    moved = [torch.stack(TensorDict({"d": each}, (4,))[order].unbind())["d"] for each in (p, q)]
    actual = answers(*moved, value[order])
    expected = {name: each[order] for name, each in expected.items()}
    torch.testing.assert_close(actual, expected, equal_nan=True)
    losses = [each["log_prob"].sum() for each in (actual, expected)]
    torch.testing.assert_close(*(torch.autograd.grad(loss, sources) for loss in losses))


@pytest.mark.parametrize("family", ELEMENTWISE, ids=name_of)
def test_nothing_cuts_the_trace(family, device):
    first, second = ELEMENTWISE[family](), ELEMENTWISE[family]()
    value = plain(family, first).sample()
    moved = on(device, (first, second, value))
    with torch_kiln.compile(full_graph=True):
        p, q = (TensorDistribution(family, **each) for each in moved[:2])
        actual = answers(p, q, moved[2])
        own = p.log_prob(p.sample())
    assert count("ExecuteComputation") == 1
    assert_same(actual, answers(plain(family, first), plain(family, second), value))
    assert own.isfinite().all()


def test_invalid_values_are_found_at_once_on_the_cpu_and_at_the_cut_on_the_device(device):
    message = "key 'scale': expected values that satisfy 'positive'"
    with pytest.raises(RuntimeError, match=message):
        TensorDistribution(D.Normal, loc=0, scale=-torch.ones(2))
    TensorDistribution(D.Normal, loc=0, scale=-torch.ones(2), device=device)
    with pytest.raises(RuntimeError, match=message):
        torch_kiln.sync()
    with pytest.raises(RuntimeError, match="log_prob: expected values that satisfy"):
        TensorDistribution(D.Exponential, rate=2).log_prob(torch.tensor(-1.0))
    with pytest.raises(ValueError, match=r"expected a shape that ends with \(3,\), found \(2,\)"):
        TensorDistribution(D.Dirichlet, concentration=leaf(3)).log_prob(leaf(2))
    trusted = TensorDistribution(D.Normal, loc=0, scale=-torch.ones(2), validate_args=False)
    assert trusted.entropy().isnan().all()


def test_other_threads_keep_their_validation():
    errors = []

    def elsewhere():
        try:
            D.Normal(0.0, -1.0)
        except ValueError as error:
            errors.append(error)

    class Waiting(D.Normal):
        def entropy(self):
            thread = threading.Thread(target=elsewhere)
            thread.start()
            thread.join()

    TensorDistribution(Waiting, loc=0, scale=1).entropy()
    assert len(errors) == 1


def test_a_mixture_holds_other_distributions():
    weights, loc = leaf(4, 3), leaf(4, 3, 2)
    mixture = TensorDistribution(
        D.MixtureSameFamily,
        mixture_distribution=TensorDistribution(D.Categorical, logits=weights),
        component_distribution=TensorDistribution(D.Normal, loc=loc, scale=1, event_dims=1),
    )
    components = D.Independent(D.Normal(loc[1:], 1), 1)
    expected = D.MixtureSameFamily(D.Categorical(logits=weights[1:]), components)
    value = expected.sample()
    torch.testing.assert_close(mixture[1:].log_prob(value), expected.log_prob(value))


def test_a_transform_that_indexing_passed_by_is_noticed():
    base = TensorDistribution(D.Normal, loc=leaf(3), scale=1)
    shift = D.AffineTransform(leaf(3), 1)
    p = TensorDistribution(D.TransformedDistribution, base_distribution=base, transforms=shift)
    assert p.sample().shape == (3,)
    with pytest.raises(ValueError, match=r"give the batch shape \(\), found \(3,\)"):
        p[0].sample()


def test_a_covariance_is_checked_inside_the_graph(fresh_dynamo):
    def entropy(matrix):
        return TensorDistribution(
            D.MultivariateNormal, loc=matrix[0], covariance_matrix=matrix
        ).entropy()

    compiled, matrix = torch.compile(entropy, backend="eager", fullgraph=True), covariance()[0]
    torch.testing.assert_close(compiled(matrix), D.MultivariateNormal(matrix[0], matrix).entropy())
    with pytest.raises(RuntimeError, match="key 'covariance_matrix': expected"):
        compiled(matrix.tril())


def test_assignment_writes_parameters():
    p = TensorDistribution(D.Normal, loc=torch.zeros(3), scale=1).clone()
    p[1] = TensorDistribution(D.Normal, loc=5, scale=2)
    p["loc"] = p["loc"] + 1
    assert (p.mean.tolist(), p.stddev.tolist()) == ([1, 6, 1], [1, 2, 1])
    with pytest.raises(ValueError, match=r"key 'family': expected .*Normal.*, found .*Laplace"):
        p[0] = TensorDistribution(D.Laplace, loc=5, scale=2)


@pytest.mark.parametrize(
    ("family", "parameters", "message"),
    [
        (D.RelaxedBernoulli, {"temperature": leaf(), "logits": leaf(2)}, "expected a number"),
        (D.Independent, {"base_distribution": D.Normal(0, 1)}, "found Normal"),
        (D.Normal(0, 1), {}, "expected a subclass of"),
    ],
)
def test_what_could_not_be_indexed_is_refused(family, parameters, message):
    with pytest.raises(TypeError, match=message):
        TensorDistribution(family, **parameters)


def test_tanh_normal_against_a_transformed_normal():
    def transformed(each):
        return D.TransformedDistribution(D.Normal(each.loc, each.scale), D.TanhTransform())

    p, q = TanhNormal(leaf(9) - 1, leaf(9)), TanhNormal(leaf(9), leaf(9))
    value = p.sample((5,))
    torch.testing.assert_close(p.log_prob(value), transformed(p).log_prob(value))
    torch.testing.assert_close(
        D.kl_divergence(p, q), D.kl_divergence(transformed(p), transformed(q))
    )
    torch.testing.assert_close(p.sample((200_000,)).mean(0), p.mean, atol=0.01, rtol=0)
    assert p.expand((2, 9)).sample().shape == (2, 9)


@pytest.mark.parametrize("loc", [0.0, -1.5, 20.0])
@pytest.mark.parametrize("scale", [1e-4, 0.3, 2.0, 50.0])
def test_tanh_normals_entropy_and_mean_against_integrals(loc, scale):
    def integral(function):
        near_zero = [(x - loc) / scale for x in (-5, 0, 5) if abs(x - loc) < 9 * scale]
        points = sorted({-9, 0, 9, *near_zero})
        return float(mpmath.quad(lambda z: function(loc + scale * z) * mpmath.npdf(z), points))

    parameters = torch.tensor([loc, scale], dtype=torch.float64, requires_grad=True)
    entropy = D.Normal(*parameters).entropy().item() + integral(
        lambda x: 2 * mpmath.log(mpmath.sech(x))
    )
    assert TanhNormal(*parameters).entropy().item() == pytest.approx(entropy, abs=1e-7)
    assert TanhNormal(*parameters).mean.item() == pytest.approx(integral(mpmath.tanh), abs=1e-7)
    assert TanhNormal(loc, scale).entropy().item() == pytest.approx(entropy, abs=1e-5, rel=1e-6)
    assert torch.autograd.gradcheck(lambda each: TanhNormal(*each).entropy(), parameters)


def test_a_saturated_tanh_normal_stays_finite():
    loc = torch.tensor([-30.0, 30.0], requires_grad=True)
    p = TensorDistribution(TanhNormal, loc=loc, scale=1)
    log_prob = p.log_prob(p.rsample())
    assert log_prob.isfinite().all()
    assert torch.autograd.grad(log_prob.sum(), loc)[0].isfinite().all()


@pytest.mark.parametrize("place", ["cpu", "kiln"])
def test_straight_through_samples(place):
    probs = torch.tensor([0.1, 0.0, 0.6, 0.3], device=place)
    logits, weights = probs.log().requires_grad_(), torch.arange(4.0, device=place)
    draws = TensorDistribution(StraightThroughOneHot, logits=logits).rsample((40_000,))
    assert D.constraints.one_hot.check(draws).all()
    assert not draws[:, 1].any()
    torch.testing.assert_close(draws.mean(0), probs, atol=0.01, rtol=0)
    torch.testing.assert_close(
        torch.autograd.grad(draws[0] @ weights, logits),
        torch.autograd.grad(logits.softmax(0) @ weights, logits),
    )
    assert "multinomial" not in unfused()
    assert StraightThroughOneHot(probs).expand((2,)).rsample().shape == (2, 4)
