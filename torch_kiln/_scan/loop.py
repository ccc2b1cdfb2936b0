"""A scan whose body is captured once, and then repeated from C++.

Whatever differs between iterations is a row of a stack, so an iteration allocates nothing and only
advances some addresses: the carry, `x`, `y`, and the intermediates that the backward pass reads.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from torch_kiln._extension import core
from torch_kiln._scan.body import (
    Body,
    is_last_backward,
    refuse_second_order,
    resolved,
    with_strides,
    without_zeros,
)
from torch_kiln._scan.trees import Tree, split_result

Step = Callable[[Any, Any], tuple[Any, Any]]


class CarryChangesDtypeError(Exception):
    pass


class Walk(NamedTuple):
    """Rows of a tensor, from `first` in steps that wrap around. A step of 0 means all of it."""

    tensor: Tensor
    first: int = 0
    step: int = 0

    def at(self, iteration: int) -> Tensor:
        row = self.first + iteration * self.step
        return self.tensor[row % len(self.tensor)] if self.step else self.tensor

    def backwards(self, iteration: int) -> "Walk":
        return Walk(self.tensor, self.first + iteration * self.step, -self.step)


class Loop:
    """The constructor traces `fn`, and computes nothing."""

    def __init__(self, fn: Step, carry: Tree, xs: Tree, device: torch.device) -> None:
        self._fn, self._carry, self._xs, self.device = fn, carry, xs, device
        # A leaf that fn returns unchanged needs no rows. Any other that gets a gradient on some
        # iteration has to be traced as having one.
        self._changing = list(range(len(carry.tensors)))
        tracks = torch.is_grad_enabled()
        self._has_gradient = [tracks and leaf.requires_grad for leaf in carry.tensors]
        while not self._trace():
            pass

    def _trace(self) -> bool:
        """False if it learned something about the carry, and has to trace again."""
        tracer = core.Tracer(self.device)
        carry = self._carry.tensors
        for at in self._changing:
            carry[at] = tracer.contiguous_placeholder(carry[at].shape, carry[at].dtype)
            carry[at].requires_grad_(self._has_gradient[at])
        tracks = torch.is_grad_enabled()
        x = [
            tracer.row_placeholder(leaf).requires_grad_(tracks and leaf.requires_grad)
            for leaf in self._xs.tensors
        ]
        following: list[Tensor] = []

        def step() -> list[Tensor]:
            result = self._fn(self._carry.around(carry).value(), self._xs.around(x).value())
            next_carry, y = split_result(result)
            following.extend(self._carry.matched(next_carry).tensors)
            self.y = Tree.of("y", y)
            outputs = [following[at] for at in self._changing] + self.y.tensors
            if any(output.device != self.device for output in outputs):
                raise RuntimeError(f"it returns a tensor that is not on {self.device}")
            return [output.clone(memory_format=torch.contiguous_format) for output in outputs]

        self.body = Body(tracer, [carry[at] for at in self._changing] + x, step)
        # In a loop, the next iteration's write would change its own carry.
        changing = [following[at] for at in self._changing]
        if any(tracer.is_mutated(leaf) and not tracer.is_new(leaf) for leaf in changing):
            raise RuntimeError("its carry is a tensor from outside that it also writes")
        if any(old.dtype != new.dtype for old, new in zip(carry, following, strict=True)):
            raise CarryChangesDtypeError("the dtypes of its carry keep changing")
        known = self._changing, self._has_gradient
        self._changing = [at for at in self._changing if following[at] is not carry[at]]
        self._has_gradient = [
            had or new.requires_grad for had, new in zip(self._has_gradient, following, strict=True)
        ]
        return known == (self._changing, self._has_gradient)

    def finish(self) -> None:
        self.body.finish(is_loop=True)
        if not self.body.forward.accepts(self._inputs() + self.body.outside):
            raise RuntimeError("it writes to memory that it also reads through another tensor")

    def _inputs(self) -> list[Tensor]:
        carry = self._carry.tensors
        return [carry[at] for at in self._changing] + self._xs.tensors

    def run(self, length: int, reverse: bool) -> tuple[Tree, Tree]:
        """Returns the last carry and the stacked `y`."""
        iterations = _Iterations(self.body, self.device, len(self._changing), length, reverse)
        results = _Scan.apply(iterations, *self._inputs(), *self.body.tracked)
        carry = self._carry.tensors
        for at, result in zip(self._changing, results, strict=False):
            carry[at] = result
        return self._carry.around(carry), self.y.around(results[len(self._changing) :])


class _Iterations:
    """The two passes of one scan. The body's first inputs and outputs are the carry."""

    def __init__(
        self, body: Body, device: torch.device, carried: int, length: int, reverse: bool
    ) -> None:
        self.body, self._device, self._carried, self._length = body, device, carried, length
        self._order = (length - 1, -1) if reverse else (0, 1)

    def _rows(self, count: int, like: Tensor) -> Tensor:
        return torch.empty((count, *like.shape), dtype=like.dtype, device=self._device)

    def _repeat(
        self,
        capture: core.Capture,
        iterations: int,
        inputs: list[Walk],
        outputs: list[Walk],
        streams: list[int],
    ) -> None:
        if core.can_replay_at_once(self._device):
            capture.repeat(iterations, inputs, outputs, streams)
            return
        count = len(streams) // iterations
        for iteration in range(iterations):
            own_streams = streams[iteration * count : (iteration + 1) * count]
            results = capture.call([walk.at(iteration) for walk in inputs], own_streams)
            for walk, result in zip(outputs, results, strict=True):
                walk.at(iteration).copy_(result)

    def forward(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the results, and what the backward pass needs."""
        body, length, carried = self.body, self._length, self._carried
        carries = [
            self._rows(length + 1 if at in body.saved else 2, init)
            for at, init in enumerate(inputs[:carried])
        ]
        for rows, init in zip(carries, inputs, strict=False):
            rows[0].copy_(init)
        reads = [Walk(rows, 0, 1) for rows in carries]
        reads += [Walk(leaf, *self._order) for leaf in inputs[carried : len(body.inputs)]]
        reads += map(Walk, body.outside)
        ys = [Walk(self._rows(length, y), *self._order) for y in body.outputs[carried:]]
        intermediates = [Walk(self._rows(length, each), 0, 1) for each in body.intermediates]
        writes = [Walk(rows, 1, 1) for rows in carries] + ys + intermediates

        self._streams = core.draw_streams(self._device, length * body.forward.stream_count)
        self._repeat(body.forward, length, reads, writes, self._streams)

        saved = [(reads + intermediates)[at] for at in body.saved]
        self._layouts = [(walk.tensor.stride(), walk.first, walk.step) for walk in saved]
        results = [rows[length % len(rows)].clone() for rows in carries]
        return results + [walk.tensor for walk in ys], [walk.tensor for walk in saved]

    def backward(
        self, given: Sequence[Tensor | None], saved_tensors: Sequence[Tensor]
    ) -> list[Tensor | None]:
        body, length, carried = self.body, self._length, self._carried
        given, has_zero = without_zeros(given)
        saved = [
            Walk(with_strides(tensor, strides), first, step)
            for tensor, (strides, first, step) in zip(saved_tensors, self._layouts, strict=True)
        ]
        of_ys = [
            Walk(resolved(each).contiguous(), *self._order)
            for each in given[carried:]
            if each is not None
        ]
        of_carries = [self._rows(2, like) for like in body.inputs[:carried]]
        for rows, each in zip(of_carries, given, strict=False):
            if each is not None:
                rows[0].copy_(each)
        totals: dict[int, Tensor] = {}
        is_given = tuple(each is not None for each in given)

        # Which parts of the carry have a gradient usually settles after an iteration.
        done = 0
        while done < length and any(is_given):
            gradient = body.gradient(is_given)
            produced = [at for at, is_produced in enumerate(gradient.is_produced) if is_produced]
            following = tuple(
                gradient.is_produced[at] and body.is_differentiable[at] for at in range(carried)
            )
            iterations = length - done if following == is_given[:carried] else 1
            for at in produced:
                if at >= carried and at not in totals:
                    totals[at] = self._zero_gradient(at)

            iteration = length - 1 - done
            reads = [Walk(of_carries[at], done, 1) for at in range(carried) if is_given[at]]
            reads += [walk.backwards(iteration) for walk in of_ys + saved]
            reads += [Walk(totals[at]) for at in gradient.sums]
            reads += map(Walk, gradient.constants)
            writes = [
                Walk(of_carries[at], done + 1, 1)
                if at < carried
                else Walk(totals[at], *self._order).backwards(iteration)
                for at in produced
                if at not in gradient.sums
            ]
            self._repeat(
                gradient.capture,
                iterations,
                reads,
                writes,
                self._streams_from(iteration, iterations),
            )

            done += iterations
            is_given = following + is_given[carried:]
            if done == length:
                totals |= {at: of_carries[at][done % 2] for at in produced if at < carried}
        leaves = range(len(body.inputs) + len(body.tracked))
        if has_zero:
            totals |= {at: self._zero_gradient(at) for at in leaves if at not in totals}
        return [totals.get(at) for at in leaves]

    def _zero_gradient(self, leaf: int) -> Tensor:
        body = self.body
        if leaf < self._carried:
            return self._rows(1, body.inputs[leaf])[0].zero_()
        if leaf < len(body.inputs):
            return self._rows(self._length, body.inputs[leaf]).zero_()
        return torch.zeros_like(body.tracked[leaf - len(body.inputs)])

    def _streams_from(self, iteration: int, iterations: int) -> list[int]:
        """The forward pass's random streams in reverse, for a body that recomputes its dropout."""
        count = self.body.forward.stream_count
        starts = range(iteration * count, (iteration - iterations) * count, -count) if count else ()
        return [stream for start in starts for stream in self._streams[start : start + count]]


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, iterations: _Iterations, *inputs: Tensor) -> tuple[Tensor, ...]:
        results, saved = iterations.forward(inputs)
        ctx.iterations = iterations  # type: ignore[attr-defined]
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        flags = zip(results, iterations.body.is_differentiable, strict=True)
        ctx.mark_non_differentiable(*(result for result, flag in flags if not flag))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:  # noqa: ANN401
        refuse_second_order("scan", "is_fn_pure")
        saved = ctx.saved_tensors
        if ctx.iterations is None:
            raise RuntimeError("Trying to backward through the graph a second time")
        gradients = ctx.iterations.backward(given, saved)
        if is_last_backward():
            ctx.iterations = None
        return None, *gradients
