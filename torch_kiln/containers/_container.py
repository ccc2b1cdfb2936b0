"""The operations that all containers have."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.utils.data._utils.collate import default_collate_fn_map

from torch_kiln._frames import inline_only
from torch_kiln.containers import _combining, _indexing, _pytree, _shapes
from torch_kiln.containers._combining import elementwise
from torch_kiln.containers._errors import expected, kind, sizes
from torch_kiln.containers._shapes import Shape, batch_dim
from torch_kiln.containers._tree import Tree, as_path, check_tensors, is_key

inline_only()

Container = TypeVar("Container", bound="TensorContainer")


def _leafwise(name: str) -> Callable[[Container], Container]:
    def method(self: Container) -> Container:
        return self._map(lambda leaf: getattr(leaf, name)(), self._shape)

    method.__name__ = name
    method.__doc__ = f"`Tensor.{name}` of each leaf."
    return method


def _binary(function: Callable[[Any, Any], Any]) -> Callable[[Container, Any], Container]:
    return lambda self, other: elementwise(function, self, other)


def _reflected(function: Callable[[Any, Any], Any]) -> Callable[[Container, Any], Container]:
    return lambda self, other: elementwise(function, other, self)


class TensorContainer(Tree):
    """The base of all containers. A `dim`, an index or a shape refers to the batch dimensions."""

    __slots__ = ()
    # NumPy would take a container for a sequence, rather than leave `scalar * container` to it.
    __array_ufunc__ = None

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        _pytree.register(cls)

    def __getitem__(self, index: Any) -> Any:
        if is_key(index):
            return self._get(as_path(index))
        return _indexing.read(self, index)

    def __setitem__(self, index: Any, value: Any) -> None:
        if is_key(index):
            self._put(as_path(index), value)
        else:
            _indexing.write(self, index, value)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.unbind())

    def update(self, entries: Any = (), /, **named: Any) -> Self:
        """Sets entries, and merges mappings into nested containers. Sets all or none."""
        if isinstance(entries, Tree):
            changed = [
                key
                for key, value in entries._static.items()
                if key not in self._static or self._static[key] != value
            ]
            entries = entries._data | {key: entries._static[key] for key in changed}
        before = [(tree, tree._data, tree._static) for tree in self._trees()]
        try:
            self._merge(dict(entries), ())
            self._merge(named, ())
        except BaseException:
            for tree, data, static in before:
                tree._fill(data, static, tree._shape, tree._device)
            raise
        return self

    def view(self, *shape: Any) -> Self:
        new = _shapes.reshaped(self._shape, _shapes.from_arguments(shape))
        return self._resized(Tensor.view, new)

    def reshape(self, *shape: Any) -> Self:
        new = _shapes.reshaped(self._shape, _shapes.from_arguments(shape))
        return self._resized(Tensor.reshape, new)

    def expand(self, *shape: Any) -> Self:
        new = _shapes.expanded(self._shape, _shapes.from_arguments(shape))
        return self._resized(Tensor.expand, new)

    def _resized(self, resize: Callable[[Tensor, Shape], Tensor], shape: Shape) -> Self:
        rank = self.ndim
        return self._map(lambda leaf: resize(leaf, (*shape, *leaf.shape[rank:])), shape)

    def permute(self, *dims: Any) -> Self:
        rank, given = self.ndim, _shapes.from_arguments(dims)
        order = [batch_dim(dim, rank) for dim in given]
        if sorted(order) != list(range(rank)):
            raise ValueError(expected((), f"each of {rank} batch dimensions once", sizes(given)))
        shape = tuple([self._shape[dim] for dim in order])
        return self._map(lambda leaf: leaf.permute([*order, *range(rank, leaf.ndim)]), shape)

    def transpose(self, dim0: int, dim1: int) -> Self:
        order = list(range(self.ndim))
        first, second = batch_dim(dim0, self.ndim), batch_dim(dim1, self.ndim)
        order[first], order[second] = second, first
        return self.permute(order)

    def squeeze(self, dim: int | Sequence[int] | None = None) -> Self:
        asked = range(self.ndim) if dim is None else _shapes.from_arguments((dim,))
        dims = [batch_dim(each, self.ndim) for each in asked]
        dropped = [each for each in dims if self._shape[each] == 1]
        shape = tuple([size for each, size in enumerate(self._shape) if each not in dropped])
        return self._resized(Tensor.view, shape)

    def unsqueeze(self, dim: int) -> Self:
        dim = batch_dim(dim, self.ndim + 1)
        shape = (*self._shape[:dim], 1, *self._shape[dim:])
        return self._map(lambda leaf: leaf.unsqueeze(dim), shape)

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> list[Self]:
        dim = batch_dim(dim, self.ndim)
        lengths = _shapes.split_sizes(self._shape[dim], split_size)
        shapes = [(*self._shape[:dim], length, *self._shape[dim + 1 :]) for length in lengths]
        return self._pieces(lambda leaf: leaf.split_with_sizes(lengths, dim), shapes)

    def unbind(self, dim: int = 0) -> list[Self]:
        dim = batch_dim(dim, self.ndim)
        shape = self._shape[:dim] + self._shape[dim + 1 :]
        return self._pieces(lambda leaf: leaf.unbind(dim), [shape for _ in range(self._shape[dim])])

    def _pieces(self, cut: Callable[[Tensor], Sequence[Tensor]], shapes: list[Shape]) -> list[Self]:
        # One call for each leaf, whose gradient is then one concatenation.
        pieces = self._map(cut, self._shape)
        # Not a tuple, in which Dynamo would not find the containers for `torch.stack`.
        return [pieces._map(operator.itemgetter(i), shape) for i, shape in enumerate(shapes)]

    def gather(self, dim: int, index: Tensor) -> Self:
        """`index` has batch dimensions only, and picks whole events."""
        rank = self.ndim
        dim = batch_dim(dim, rank)
        check_tensors((index,))
        shape = tuple(index.shape)
        if len(shape) != rank or any(
            each != dim and shape[each] > self._shape[each] for each in range(rank)
        ):
            wanted = f"an index that fits the batch shape {sizes(self._shape)} outside dim {dim}"
            raise ValueError(expected((), wanted, sizes(shape)))

        def gather_leaf(leaf: Tensor) -> Tensor:
            event = leaf.shape[rank:]
            return leaf.gather(dim, _shapes.over_events(index, len(event)).expand(*shape, *event))

        return self._map(gather_leaf, shape)

    def apply(
        self,
        function: Callable[..., Tensor],
        *others: "TensorContainer",
        shape: Sequence[int] | None = None,
    ) -> Self:
        """`function` of each leaf and of its peers in `others`. `shape` is a new batch shape."""
        _combining.check_same_batch(self, others)

        def checked(*leaves: Tensor) -> Tensor:
            check_tensors(leaves)
            result = function(*leaves)
            if not isinstance(result, Tensor):
                raise TypeError(expected((), "the function to return a Tensor", kind(result)))
            return result

        return self._map(
            checked, self._shape if shape is None else tuple(shape), others
        )._check_shapes()

    def to(self, *arguments: Any, **options: Any) -> Self:
        """`Tensor.to` of each leaf. Entries that are set later follow to a device named here."""

        def move(leaf: Tensor) -> Tensor:
            return leaf.to(*arguments, **options)

        target = options.get("device", arguments[0] if arguments else None)
        if not isinstance(target, (str, int, torch.device, Tensor)):
            return self._map(move, self._shape)
        device = target.device if isinstance(target, Tensor) else torch.device(target)
        return self._moved(device, move, ())

    def cpu(self) -> Self:
        return self.to("cpu")

    def cuda(
        self, device: torch.device | str | int | None = None, non_blocking: bool = False
    ) -> Self:
        target = torch.device("cuda", device) if isinstance(device, int) else device or "cuda"
        return self.to(target, non_blocking=non_blocking)

    def clone(self, *, memory_format: torch.memory_format = torch.preserve_format) -> Self:
        return self._map(lambda leaf: leaf.clone(memory_format=memory_format), self._shape)

    def clamp(self, min: Any = None, max: Any = None) -> Self:
        if min is None and max is None:
            raise ValueError(expected((), "min or max", "neither"))
        if isinstance(min, (Tree, Tensor)) == isinstance(max, (Tree, Tensor)):
            clamped: Self = elementwise(torch.clamp, self, min, max)
            return clamped
        # PyTorch does not take a tensor and a number together.
        clamped = self if min is None else elementwise(torch.clamp, self, min, None)
        return clamped if max is None else elementwise(torch.clamp, clamped, None, max)

    __add__, __radd__ = _binary(operator.add), _reflected(operator.add)
    __sub__, __rsub__ = _binary(operator.sub), _reflected(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul), _reflected(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _reflected(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _reflected(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod), _reflected(operator.mod)
    __pow__, __rpow__ = _binary(operator.pow), _reflected(operator.pow)
    add, sub, mul, div, pow = __add__, __sub__, __mul__, __truediv__, __pow__

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: Sequence[type],
        arguments: Sequence[Any] = (),
        options: dict[str, Any] | None = None,
    ) -> Any:
        if function in _TORCH_FUNCTIONS:
            return _TORCH_FUNCTIONS[function](*arguments, **(options or {}))
        if function.__name__ in _ARITHMETIC and len(arguments) == 2 and not options:
            return elementwise(_ARITHMETIC[function.__name__], *arguments)
        return NotImplemented

    # Last, since these names hide the builtin types from the annotations of what follows.
    __abs__ = abs = _leafwise("abs")
    __neg__ = neg = _leafwise("neg")
    sqrt = _leafwise("sqrt")
    log = _leafwise("log")
    detach = _leafwise("detach")
    contiguous = _leafwise("contiguous")
    pin_memory = _leafwise("pin_memory")
    double = _leafwise("double")
    float = _leafwise("float")
    half = _leafwise("half")
    bfloat16 = _leafwise("bfloat16")
    long = _leafwise("long")
    int = _leafwise("int")
    short = _leafwise("short")
    char = _leafwise("char")
    byte = _leafwise("byte")
    bool = _leafwise("bool")


def _method(name: str) -> Callable[..., Any]:
    return lambda input, *arguments, **options: getattr(input, name)(*arguments, **options)


# Dynamo sends `tensor * container` to __torch_function__, and does not go on to try `__rmul__`.
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "__floordiv__": operator.floordiv,
    "remainder": operator.mod,
    "pow": operator.pow,
}

_TORCH_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.stack: _combining.stack,
    torch.cat: _combining.cat,
    torch.concat: _combining.cat,
    torch.where: _combining.where,
    **{
        getattr(torch, name): _method(name)
        for name in (
            *("reshape", "permute", "transpose", "squeeze", "unsqueeze", "split", "unbind"),
            *("gather", "clone", "abs", "neg", "sqrt", "log", "clamp"),
        )
    },
}

default_collate_fn_map[TensorContainer] = _combining.collate_trees
