"""The container whose entries are a distribution's parameters."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, constraints, kl, register_kl
from torch.overrides import TorchFunctionMode

from torch_kiln._frames import inline_only
from torch_kiln.containers._container import TensorContainer
from torch_kiln.containers._dataclass import holds_arrays
from torch_kiln.containers._dict import admit
from torch_kiln.containers._errors import Path, at, expected, kind, sizes
from torch_kiln.containers._shapes import broadcast
from torch_kiln.containers._tree import Device, in_order

inline_only()

_SETTINGS = ("event_dims", "family", "validate_args")
# These must be tensors, yet do not vary over the batch.
_SHARED_NUMBERS = ("temperature",)
# Constraints whose class does not say what their bound is.
_BOUNDS = ("positive", "nonnegative", "unit_interval")


class TensorDistribution(TensorContainer):
    """`family(**parameters)` as a container, for any family in `torch.distributions`' style.

    The batch shape is the distribution's, less the last `event_dims` dimensions, over which
    `log_prob`, `entropy` and KL sum. Parameters and values are checked without being read back.
    """

    __slots__ = ()

    def __init__(
        self,
        family: type[Distribution],
        *,
        event_dims: int = 0,
        device: Device | None = None,
        validate_args: bool = True,
        **parameters: Any,
    ) -> None:
        if not (isinstance(family, type) and issubclass(family, Distribution)):
            raise TypeError(
                expected((), "a subclass of torch.distributions.Distribution", kind(family))
            )
        self._start((), device)
        settings = {"event_dims": event_dims, "family": family, "validate_args": validate_args}
        self._static, given = settings, {}
        for name, value in in_order(parameters).items():
            if isinstance(value, (Tensor, TensorDistribution)):
                given[name] = admit(self, value, (name,))
            elif isinstance(value, Distribution) or holds_arrays(value):
                raise TypeError(expected((name,), "a Tensor or a TensorDistribution", kind(value)))
            elif value is not None:
                settings[name] = value
        self._data = given
        with _trusting():
            self._spread(self._build())

    def _spread(self, built: Distribution) -> None:
        """Gives every parameter the whole batch shape."""
        batch, event_dims = tuple(built.batch_shape), self._static["event_dims"]
        if not 0 <= event_dims <= len(batch):
            raise ValueError(expected((), f"event_dims from 0 to {len(batch)}", str(event_dims)))
        data, static = dict(self._data), dict(self._static)
        rules = built.arg_constraints
        for name, value in {**self._data, **self._static}.items():
            if isinstance(value, TensorDistribution):
                data[name] = value.expand(*batch, *value._shape[len(batch) :])
            elif name in rules:
                tensor = value if isinstance(value, Tensor) else self._number(static.pop(name))
                data[name] = tensor.expand(
                    (*batch, *tensor.shape[tensor.ndim - _event_rank(rules[name]) :])
                )
                if self._static["validate_args"]:
                    # The family's own copy, in which probabilities have been normalized.
                    _assert(rules[name], getattr(built, name), f"{at((name,))}expected values")
            elif isinstance(value, Tensor):
                wanted = f"a number, since {kind(built)} has no such parameter for each element"
                raise TypeError(expected((name,), wanted, "a Tensor"))
        self._fill(in_order(data), in_order(static), batch[: len(batch) - event_dims], self._device)

    def _number(self, value: float) -> Tensor:
        for leaf in self._leaves():
            if leaf.is_floating_point():
                return leaf.new_full((), value)
        return torch.full((), float(value), device=self.device)

    def _build(self) -> Distribution:
        arguments = {name: value for name, value in self._static.items() if name not in _SETTINGS}
        for name in _SHARED_NUMBERS:
            if name in arguments:
                arguments[name] = self._number(arguments[name])
        for name, child in self._data.items():
            arguments[name] = child if isinstance(child, Tensor) else child.distribution()
        built: Distribution = self._static["family"](**arguments, validate_args=False)
        return built

    def _rebuild(self) -> Distribution:
        built = self._build()
        found = tuple(built.batch_shape)[: len(built.batch_shape) - self._static["event_dims"]]
        if found != self._shape:
            # Such as a transform that holds a tensor, which indexing has skipped.
            wanted = f"arguments that give the batch shape {sizes(self._shape)}"
            raise ValueError(expected((), wanted, sizes(found)))
        return built

    def distribution(self) -> Distribution:
        """A `torch.distributions` object over the parameters as they are now."""
        with _trusting():
            built, event_dims = self._rebuild(), self._static["event_dims"]
            return Independent(built, event_dims, validate_args=False) if event_dims else built

    def _store(self, key: str, value: Any, path: Path) -> None:
        if key not in self._data:
            raise TypeError(expected(path, f"one of the parameters {list(self._data)}", repr(key)))
        old, new = self._data[key], admit(self, value, path)
        if isinstance(old, Tensor) != isinstance(new, Tensor):
            raise TypeError(expected(path, f"a {kind(old)}", kind(new)))
        if new.shape != old.shape:
            raise ValueError(expected(path, f"the shape {sizes(old.shape)}", sizes(new.shape)))
        self._data = {**self._data, key: new}

    def _ask(self, question: Callable[[Distribution], Tensor]) -> Tensor:
        with _trusting():
            return question(self.distribution())

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._ask(lambda built: built.sample(torch.Size(sample_shape)))

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self._ask(lambda built: built.rsample(torch.Size(sample_shape)))

    def log_prob(self, value: Tensor) -> Tensor:
        def checked(built: Distribution) -> Tensor:
            if self._static["validate_args"]:
                _check_sample(built, value)
            return built.log_prob(value)

        return self._ask(checked)

    def entropy(self) -> Tensor:
        return self._ask(lambda built: built.entropy())

    def kl_divergence(self, other: "TensorDistribution") -> Tensor:
        """KL(self ‖ other), which `torch.distributions.kl_divergence` gives too."""
        if not isinstance(other, TensorDistribution):
            raise TypeError(expected((), "a TensorDistribution", kind(other)))
        event_dims, found = self._static["event_dims"], other._static["event_dims"]
        if found != event_dims:
            raise ValueError(expected(("event_dims",), str(event_dims), str(found)))
        with _trusting():
            p, q = self._rebuild(), other._rebuild()
            formula = _kl_formula(type(p), type(q))
            if formula is None:
                raise NotImplementedError(
                    f"no KL divergence of {kind(p)} from {kind(q)} is registered"
                )
            divergence = formula(p, q)
        return divergence.sum(list(range(-event_dims, 0))) if event_dims else divergence

    @property
    def mean(self) -> Tensor:
        return self._ask(lambda built: built.mean)

    @property
    def mode(self) -> Tensor:
        return self._ask(lambda built: built.mode)

    @property
    def variance(self) -> Tensor:
        return self._ask(lambda built: built.variance)

    @property
    def stddev(self) -> Tensor:
        return self._ask(lambda built: built.stddev)


register_kl(TensorDistribution, TensorDistribution)(TensorDistribution.kl_divergence)


def _kl_formula(p: type, q: type) -> Callable[[Distribution, Distribution], Tensor] | None:
    """Avoids `kl_divergence`, whose cache would change and fail a Dynamo guard."""
    formula = kl._KL_REGISTRY.get((p, q)) or kl._dispatch_kl(p, q)
    return None if formula is NotImplemented else formula


class _SkipChecks(TorchFunctionMode):
    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Sequence[type],
        arguments: Sequence[Any] = (),
        options: dict[str, Any] | None = None,
    ) -> Any:
        return function is torch._is_all_true or function(*arguments, **(options or {}))


def _trusting() -> contextlib.AbstractContextManager[Any]:
    """Families build others without passing `validate_args` on, and those would read values back.

    Unlike PyTorch's global default, a mode affects only this thread.
    """
    return _SkipChecks() if Distribution._validate_args else contextlib.nullcontext()


def _event_rank(rule: constraints.Constraint) -> int:
    rank = rule._event_dim if isinstance(rule, constraints._Dependent) else rule.event_dim
    return 0 if rank is NotImplemented else rank


def _assert(rule: constraints.Constraint, value: Tensor, subject: str) -> None:
    """Fails when the work runs, so that the host need not wait for it."""
    if isinstance(rule, constraints._Dependent):
        return
    while isinstance(rule, constraints.independent):
        rule = rule.base_constraint
    name = kind(rule).lstrip("_")
    for known in _BOUNDS:
        if rule is getattr(constraints, known):
            name = known
    if isinstance(rule, constraints._Symmetric):
        # PyTorch's check reads its result back. The factorization tests for definiteness.
        valid = torch.isclose(value, value.mT, atol=1e-6)
    else:
        valid = rule.check(value)
    torch._assert_async(valid.all(), f"{subject} that satisfy '{name}', found others")


def _check_sample(built: Distribution, value: Tensor) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(expected((), "a Tensor", kind(value)))
    event = tuple(built.event_shape)
    rank = value.ndim - len(event)
    if rank < 0 or tuple(value.shape[rank:]) != event:
        raise ValueError(expected((), f"a shape that ends with {sizes(event)}", sizes(value.shape)))
    broadcast(tuple(built.batch_shape), tuple(value.shape[:rank]))
    if built.support is not None:
        _assert(built.support, value, "log_prob: expected values")
