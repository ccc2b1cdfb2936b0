"""A pure function of tensors, captured together with its backward pass.

The function's Python runs once, on placeholders. Its autograd graph is kept, and gives a capture
for each set of outputs that has a gradient: zeros in place of a missing one could make NaN.
"""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import _engine_run_backward
from torch.overrides import TorchFunctionMode

from torch_kiln._extension import core
from torch_kiln._tracing import record


def device_to_capture(tensors: Sequence[Tensor]) -> torch.device | None:
    """None where a compiler, a transform or a subclass has to see every iteration's operators."""
    is_observed = (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )
    if is_observed or not all(map(is_ordinary, tensors)):
        return None
    devices = {tensor.device for tensor in tensors}
    return devices.pop() if len(devices) == 1 else None


def is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and core.is_plain(tensor)


def warn_uncaptured(what: str, error: Exception, stacklevel: int) -> None:
    reason = str(error).partition("\n")[0]
    warnings.warn(f"{what} could not be captured: {reason}", stacklevel=stacklevel + 1)


def refuse_second_order(name: str, option: str) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(f"{name}: create_graph=True needs {option}=False")


def is_last_backward() -> bool:
    return not torch._C._autograd._get_current_graph_task_keep_graph()


def with_strides(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """Hooks on saved tensors keep their values, but need not keep their layout."""
    if tensor.stride() == strides:
        return tensor
    laid_out = tensor.new_empty_strided(tensor.shape, strides)
    distinct = tuple(slice(1 if stride == 0 else None) for stride in strides)
    laid_out[distinct].copy_(tensor[distinct])
    return laid_out


def without_zeros(gradients: Sequence[Tensor | None]) -> tuple[list[Tensor | None], bool]:
    """Autograd's zero tensor may have no memory, and adds nothing even to an infinity, so it counts
    as no gradient. Also returns whether there was one: a missing result is then zero, not None."""
    is_zero = [each is not None and each._is_zerotensor() for each in gradients]
    pairs = zip(gradients, is_zero, strict=True)
    return [None if flag else each for each, flag in pairs], any(is_zero)


def resolved(tensor: Tensor) -> Tensor:
    return tensor.resolve_conj().resolve_neg()


@contextlib.contextmanager
def _without_caches() -> Iterator[None]:
    """Autocast would keep a placeholder as a weight's cast, and Dynamo would compile for one."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield


class _RefusingLists(TorchFunctionMode):
    """A CPU tensor's `tolist` calls no operator, so the tracer would not see the read."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is Tensor.tolist:
            raise RuntimeError("the host reads a tensor with tolist()")
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Gradient:
    """Its inputs are the outputs' gradients, what was saved, `sums` and `constants`.

    Its outputs are the gradients of the leaves that `is_produced` marks, less those in `sums`.
    """

    capture: core.Capture
    is_produced: list[bool]
    given_strides: list[tuple[int, ...]]
    sums: list[int]  # the leaves whose gradient it adds to an input
    constants: list[Tensor]


class Body:
    """The inputs of `forward` are `inputs + outside`. Its outputs are `outputs + intermediates`."""

    forward: core.Capture
    outside: list[Tensor]
    intermediates: list[Tensor]
    # Positions in `inputs + outside + intermediates` of what the backward pass reads.
    saved: list[int]

    def __init__(
        self, tracer: core.Tracer, inputs: list[Tensor], function: Callable[[], list[Tensor]]
    ) -> None:
        self._tracer = tracer
        self._first_node = torch._C._autograd._get_sequence_nr()
        self._gradients: dict[tuple[bool, ...], Gradient] = {}
        self.inputs = inputs
        with _without_caches(), _RefusingLists():
            self.outputs, self._part = record(tracer, function)
        if any(map(tracer.is_mutated, inputs + tracer.tracked())):
            raise RuntimeError("it writes to an argument, or to a tensor that has a gradient")
        self.is_differentiable = tuple(output.requires_grad for output in self.outputs)
        # The tensors from outside that get a gradient. They follow `inputs` among the leaves.
        self.tracked = tracer.tracked() if any(self.is_differentiable) else []

    def finish(self, is_loop: bool) -> None:
        """In a loop the gradients of `tracked` are summed, and the others are contiguous."""
        tracer = self._tracer
        self._is_loop = is_loop
        stand_ins = [tracer.placeholder(tensor).requires_grad_() for tensor in self.tracked]
        core.redirect_gradients(self.outputs, self.tracked, stand_ins, self._first_node)
        self._leaves = self.inputs + stand_ins

        # What a backward pass saves is known only once the fullest one has been recorded.
        backward = self._record_backward(self.is_differentiable)
        self.outside = tracer.outside_tensors()
        known = {id(tensor) for tensor in self.inputs + self.outside + backward.own_inputs}
        self.intermediates = [each for each in backward.part.sources if id(each) not in known]
        self._values = self.inputs + self.outside + self.intermediates
        read = set(map(id, backward.part.sources))
        self.saved = [at for at, value in enumerate(self._values) if id(value) in read]
        if any(tracer.is_mutated(value) for value in self.outside if id(value) in read):
            raise RuntimeError("its gradient needs a tensor that it also writes")

        self.forward = tracer.capture(
            self._part, self.inputs + self.outside, self.outputs + self.intermediates
        )
        self._gradients[self.is_differentiable] = self._capture(backward)

    def gradient(self, is_given: tuple[bool, ...]) -> Gradient:
        """The backward pass for when these outputs have a gradient."""
        if is_given not in self._gradients:
            self._gradients[is_given] = self._capture(self._record_backward(is_given))
        return self._gradients[is_given]

    def _record_backward(self, is_given: tuple[bool, ...]) -> "_Backward":
        tracer = self._tracer
        roots = [output for output, given in zip(self.outputs, is_given, strict=True) if given]
        backward = _Backward([tracer.dense_placeholder(root) for root in roots])

        def differentiate() -> None:
            wanted = tuple(leaf for leaf in self._leaves if leaf.requires_grad)
            found = iter(
                _engine_run_backward(
                    tuple(roots), tuple(backward.given), True, False, wanted, True, False
                )
                if roots and wanted
                else [None] * len(wanted)
            )
            for at, leaf in enumerate(self._leaves):
                gradient = next(found) if leaf.requires_grad else None
                backward.is_produced.append(gradient is not None)
                if gradient is not None:
                    self._deliver(backward, at, gradient)

        with torch.no_grad(), torch._C._DisableAutocast(), _without_caches():
            _, backward.part = record(tracer, differentiate)
        return backward

    def _deliver(self, backward: "_Backward", leaf: int, gradient: Tensor) -> None:
        tracer = self._tracer
        if self._is_loop and leaf >= len(self.inputs):
            backward.sums[leaf] = tracer.dense_placeholder(self._leaves[leaf]).add_(gradient)
            return
        # Autograd may keep a gradient and write to it, so no two may share memory.
        origin = tracer.origin(gradient)
        is_own = tracer.is_new(gradient) and all(
            tracer.origin(other) is not origin for other in backward.outputs
        )
        if self._is_loop:
            is_whole = gradient.is_contiguous() and gradient.nbytes == origin.nbytes
            if not (is_own and is_whole and not gradient.is_conj() and not gradient.is_neg()):
                gradient = gradient.clone(memory_format=torch.contiguous_format)
        elif not is_own:
            gradient = gradient.clone()
        backward.outputs.append(gradient)

    def _capture(self, backward: "_Backward") -> Gradient:
        saved = [self._values[at] for at in self.saved]
        inputs = [*backward.given, *saved, *backward.sums.values()]
        known = set(map(id, inputs))
        constants = [source for source in backward.part.sources if id(source) not in known]
        capture = self._tracer.capture(backward.part, inputs + constants, backward.outputs)
        strides = [given.stride() for given in backward.given]
        return Gradient(capture, backward.is_produced, strides, list(backward.sums), constants)


class _Backward:
    """A backward pass as it is recorded."""

    part: core.Part

    def __init__(self, given: list[Tensor]) -> None:
        self.given = given
        self.is_produced: list[bool] = []
        self.sums: dict[int, Tensor] = {}
        self.outputs: list[Tensor] = []

    @property
    def own_inputs(self) -> list[Tensor]:
        return [*self.given, *self.sums.values()]
