"""scan against a Python loop in eager PyTorch."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import torch_kiln
from benchmarks import capture
from tests.support import assert_identical, assert_same, count, on, peak_bytes, run_script, snippets
from torch_kiln import scan

# A pure body that falls back to the loop warns, and no test may pass that way unnoticed.
pytestmark = pytest.mark.filterwarnings("error:scan")


@pytest.fixture(params=["cpu", "kiln"])
def place(request, device):
    return torch.device(request.param)


@pytest.fixture(params=[False, True], ids=["impure", "pure"])
def pure(request):
    return request.param


def loop(fn, carry, xs, reverse=False, is_fn_pure=None):
    length = len(next(leaf for leaf in tree_leaves(xs) if leaf is not None))
    ys = [None] * length
    for at in reversed(range(length)) if reverse else range(length):
        carry, y = fn(carry, tree_map_only(torch.Tensor, lambda leaf, at=at: leaf[at], xs))
        ys[at], spec = tree_flatten(y)
    columns = zip(*ys, strict=True)
    return carry, spec.unflatten([None if c[0] is None else torch.stack(c) for c in columns])


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def with_gradients(results, inputs):
    roots = [each for each in tensors(results) if each.requires_grad]
    if roots:
        sum(each.float().sin().sum() for each in roots).backward()
    flags = [each.requires_grad for each in tensors(results)]
    return results, flags, [each.grad for each in tensors(inputs)]


def compare(program, inputs, place, pure, reverse=False, **tolerances):
    """`program(scan, *inputs)` has the values and the gradients that it has with a loop."""

    def run(implementation, device):
        moved = on(device, inputs)
        results = program(
            lambda *args: implementation(*args, reverse=reverse, is_fn_pure=pure), *moved
        )
        return with_gradients(results, moved)

    assert_same(run(scan, place), run(loop, "cpu"), **tolerances)


def leaf(*sizes):
    return torch.randn(*sizes, requires_grad=True)


def rnn(scan, h, xs, w, u):
    def cell(h, x):
        h = torch.tanh(x @ w + h @ u.T)
        return h, h

    return scan(cell, h, xs)


def rnn_inputs(length=5):
    return torch.zeros(2, 4), leaf(length, 2, 3), leaf(3, 4), leaf(4, 4)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [1, 2, 7])
def test_a_recurrent_cell(place, pure, reverse, length):
    compare(rnn, rnn_inputs(length), place, pure, reverse)


def pytrees(scan, a, b, xs):
    def step(carry, x):
        total = carry["a"] + x[0] * x[1]["scale"]
        following = {
            "count": carry["count"] + 1,
            "none": None,
            "b": [carry["b"][0] * 0.5],
            "a": total,
        }
        return following, {"sum": total.sum(), "nothing": None, "pair": (x[0] > 0, carry["count"])}

    init = {"a": a, "b": [b], "none": None, "count": a.new_zeros((), dtype=torch.long)}
    carry, ys = scan(step, init, (xs, {"scale": xs[:, 0], "absent": None}))
    return dict(sorted(carry.items())), ys


def no_outputs(scan, a, b, xs):
    return scan(lambda carry, x: (carry * x + b, None), a, xs)


def no_carry(scan, a, b, xs):
    return scan(lambda _, x: (None, x * b), None, xs)


def swapped_carry(scan, a, b, xs):
    return scan(lambda carry, x: ((carry[1], carry[0] * x), None), (a, b), xs)[0][0]


def carry_handed_on(scan, a, b, xs):
    return scan(lambda carry, x: ((carry[0] + x * carry[1], carry[1]), carry[1]), (a, b), xs)


def outputs_that_are_inputs(scan, a, b, xs):
    return scan(lambda carry, x: (x, (carry, x, b, x[1:])), a, xs)


def related_captures(scan, a, b, xs):
    derived = b.exp()
    b.register_hook(lambda gradient: gradient * 2)
    return scan(lambda carry, x: (carry * b + derived * x + derived[0], carry), a, xs)


def captures_what_it_scans(scan, a, b, xs):
    return scan(lambda carry, x: (carry * a + x * xs.mean(0), x), a, xs)


def unused_output_with_infinite_slope(scan, a, b, xs):
    def step(carry, x):
        return (carry[0] * x, (carry[1] * 0).sqrt()), (carry[0] * 0).sqrt()

    return scan(step, (a, b), xs)[0][0]


def detached_carry(scan, a, b, xs):
    return scan(lambda carry, x: ((carry + x).detach(), carry * b), a, xs)


def strided_inputs(scan, a, b, xs):
    xs = (xs.T.contiguous().T[1:], b.expand(3, 3))
    return scan(lambda carry, x: (carry * x[0] + x[1], carry.T), a.expand(2, 3), xs)


def temporaries_written_in_place(scan, a, b, xs):
    def step(carry, x):
        total = torch.tensor([1.0, 2.0, 3.0], device=x.device)
        total += x
        total[1] = 0.5
        total[[0, 2]] *= carry[:2]
        return total.unsqueeze_(0).relu_().squeeze(0) + torch.ones(3, device=x.device), total

    return scan(step, a, xs)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        ctx.save_for_backward(value)
        return value.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].cos()


def custom_gradient(scan, a, b, xs):
    return scan(lambda carry, x: (StraightThrough.apply(b) * carry + x, None), a, xs)


def nested(scan, a, b, xs):
    def outer(carry, x):
        inner, ys = scan(lambda total, each: ((total * each + b[0]).tanh(), total), carry[0], x)
        return carry * inner + ys, ys

    return scan(outer, a, xs)


def compiled_body(scan, a, b, xs):
    step = lambda carry, x: (carry * b + x, None)  # noqa: E731
    return scan(torch.compile(step, backend="eager"), a, xs)


def checkpoint_inside(scan, a, b, xs):
    def step(carry, x):
        return checkpoint(lambda c: (c * b + x).sin().exp(), carry, use_reentrant=False), carry

    return scan(step, a, xs)


def checkpoint_around(scan, a, b, xs):
    return checkpoint(no_outputs, scan, a, b.exp(), xs, use_reentrant=False)


def saved_elsewhere(scan, a, b, xs):
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.detach().contiguous().clone(), lambda t: t
    ):
        return strided_inputs(scan, a, b, xs)


def empty_leaves(scan, a, b, xs):
    return scan(lambda carry, x: (carry + x[:0], x.sum() + carry.sum()), a[:0], xs)


def without_gradients(scan, a, b, xs):
    with torch.no_grad():
        first = no_outputs(scan, a, b, xs)
    with torch.inference_mode():
        return first, outputs_that_are_inputs(scan, a * 2, b, xs.detach())


@pytest.mark.parametrize(
    "program",
    [
        pytrees,
        no_outputs,
        no_carry,
        swapped_carry,
        carry_handed_on,
        outputs_that_are_inputs,
        related_captures,
        captures_what_it_scans,
        unused_output_with_infinite_slope,
        detached_carry,
        strided_inputs,
        temporaries_written_in_place,
        custom_gradient,
        nested,
        compiled_body,
        checkpoint_inside,
        checkpoint_around,
        saved_elsewhere,
        empty_leaves,
        without_gradients,
    ],
)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.filterwarnings("ignore:The use of `x.T`")
def test_programs(program, place, pure, reverse):
    compare(program, (leaf(3), leaf(3), leaf(4, 3)), place, pure, reverse)


def test_modules_train_and_update_their_buffers(place, pure):
    def run(implementation, device):
        torch.manual_seed(0)
        cell, norm, table = nn.LSTMCell(3, 4), nn.BatchNorm1d(4), nn.Embedding(9, 3)
        model = nn.ModuleList([cell, norm, table]).double().to(device)
        tokens = torch.randint(9, (6, 5)).to(device)
        zeros = torch.zeros(5, 4, dtype=torch.double, device=device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(state, token):
            state = cell(table(token), state)
            return state, norm(state[0])

        for _ in range(2):
            optimizer.zero_grad()
            implementation(step, (zeros, zeros), tokens, is_fn_pure=pure)[1].sin().sum().backward()
            optimizer.step()
        return dict(model.state_dict())

    assert_same(run(scan, place), run(loop, "cpu"))


def test_zero_length_has_no_effect(place, pure):
    norm, init = nn.BatchNorm1d(3).to(place), torch.ones(2, 3, device=place)
    xs = torch.ones(0, 2, 3, device=place)
    carry, ys = scan(lambda c, x: (norm(c + x), (x.sum(0).long(), None)), init, xs, is_fn_pure=pure)
    assert carry is init
    assert_identical(ys, (torch.empty(0, 3, dtype=torch.long), None))
    assert norm.num_batches_tracked == 0
    assert scan(lambda c, x: (c, x * x.sum().item()), init, xs)[1].shape == (0, 2, 3)


@pytest.mark.parametrize("wrap", ["plain", "checkpoint", "nested"])
def test_dropout_differs_on_each_iteration_and_matches_its_gradient(place, pure, wrap):
    def drop(x):
        if wrap == "checkpoint":
            return checkpoint(nn.functional.dropout, x, use_reentrant=False)
        if wrap == "nested":
            rows = x.view(2, -1)
            ys = scan(
                lambda _, row: (None, nn.functional.dropout(row)), None, rows, is_fn_pure=pure
            )
            return ys[1].flatten()
        return nn.functional.dropout(x)

    def run():
        xs = torch.ones(6, 200, device=place, requires_grad=True)
        ys = scan(lambda _, x: (None, drop(x)), None, xs, is_fn_pure=pure)[1]
        ys.sum().backward()
        assert_identical(xs.grad, ys.detach().cpu())
        return ys.detach().cpu()

    torch.manual_seed(1)
    first, second = run(), run()
    assert len(torch.cat([first, second]).view(24, 100).unique(dim=0)) == 24
    assert 0.9 < first.mean() < 1.1
    torch.manual_seed(1)
    assert_identical(run(), first)


def test_a_capture_draws_the_numbers_that_the_loop_draws_on_the_device(device):
    def run(pure):
        torch.manual_seed(2)
        xs = torch.ones(4, 50, device=device)
        step = lambda c, x: (c + torch.randn_like(x), nn.functional.dropout(x))  # noqa: E731
        return scan(step, xs[0], xs, is_fn_pure=pure), torch.rand(3, device=device)

    assert_identical(run(True), on("cpu", run(False)))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [1, 4])
def test_autocast_may_lower_the_carry(place, pure, reverse, length):
    def program(scan, h, xs, w, u):
        with torch.autocast(h.device.type, torch.bfloat16):
            carry, ys = rnn(scan, h, xs, w, u)
            return carry, ys, xs[0] @ w

    compare(program, rnn_inputs(length), place, pure, reverse, rtol=0.05, atol=0.05)


def test_a_pure_body_runs_a_fixed_number_of_times_and_compiles_once(place):
    calls = []

    def cell(h, x):
        calls.append(None)
        return checkpoint(
            lambda: (calls.append(None), (h * w + x).tanh())[1], use_reentrant=False
        ), h

    def train(length):
        calls.clear()
        torch_kiln.metrics.clear_all()
        xs = torch.ones(length, 3, device=place)
        scan(cell, xs[0], xs, is_fn_pure=True)[1].sum().backward()
        torch_kiln.sync()
        return len(calls), count("RecordedOp"), count("KernelCompile")

    w = leaf(3).to(place)
    short, long = train(5), train(300)
    assert short[:2] == long[:2]
    assert long[2] == 0


def test_nested_pure_bodies_run_a_fixed_number_of_times(place):
    def calls_for(length):
        calls = []

        def inner(carry, x):
            calls.append(None)
            return carry + x, None

        xs = torch.ones(length, length, device=place)
        total, _ = scan(
            lambda c, x: scan(inner, c, x, is_fn_pure=True), xs[0, 0], xs, is_fn_pure=True
        )
        assert total == 1 + length**2
        return len(calls)

    assert calls_for(3) == calls_for(20) == 1


def test_a_pure_body_sees_what_its_closure_holds_now(place):
    def step(carry, x):
        return carry + x * weight * scale, None

    xs = torch.ones(3, device=place)
    for scale in (1.0, 2.5):
        weight = torch.full((), scale, device=place)
        assert scan(step, xs[0], xs, is_fn_pure=True)[0] == 1 + 3 * scale**2


def test_an_impure_body_runs_on_every_iteration(place):
    factors = iter(range(1, 5))
    xs = torch.ones(4, device=place)
    assert scan(lambda carry, x: (carry * x * next(factors), None), xs[0], xs)[0] == 24


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda c, x: (c + x if x.sum() > 0 else c, None), "_local_scalar_dense"),
        (lambda c, x: (c + x.tolist()[0], None), "tolist"),
        (lambda c, x: (c + x[x > 0].sum(), None), "aten::index"),
        (lambda c, x: (c.add_(x), None), "writes to an argument"),
    ],
)
def test_a_body_that_cannot_be_captured_runs_as_a_loop(place, step, reason):
    with pytest.warns(UserWarning, match=f"fn ran on every iteration.*({reason})"):
        compare(
            lambda scan, a, xs: scan(step, a, xs), (torch.ones(3), torch.randn(6, 3)), place, True
        )


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("written", ["carry", "view", "closure"])
def test_each_y_has_the_value_that_its_iteration_gave_it(place, pure, written, reverse):
    kept = torch.zeros(1, device=place)

    def step(carry, x):
        total = (kept if written == "closure" else carry).add_(x)
        return carry, total[:] if written == "view" else total

    xs = torch.tensor([[1.0], [2.0], [3.0]], device=place)
    falls_back = pure and written != "closure"
    with pytest.warns(match="writes to an argument") if falls_back else contextlib.nullcontext():
        _, sums = scan(step, torch.zeros(1, device=place), xs, reverse=reverse, is_fn_pure=pure)
    assert sums.flatten().tolist() == ([6, 5, 3] if reverse else [1, 3, 6])


def test_a_carry_that_the_next_iteration_writes_through_the_closure_runs_as_a_loop(place):
    kept = torch.zeros((), device=place)
    with pytest.warns(UserWarning, match="a tensor from outside that it also writes"):
        _, ys = scan(
            lambda carry, x: (kept.add_(x), carry * 1),
            torch.zeros((), device=place),
            torch.ones(3, device=place),
            is_fn_pure=True,
        )
    assert ys.tolist() == [0, 2, 3]


def test_a_body_that_writes_what_it_scans_runs_as_a_loop(place):
    def program(scan, xs):
        return scan(lambda _, x: (None, xs[3].add_(x * 2).sum()), None, xs)

    with pytest.warns(UserWarning, match="also reads"):
        compare(program, (torch.randn(4, 1, 3)[:, 0],), place, True)


@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        (lambda c, x: ({"h": c["h"][:1]}, x), ValueError, r"carry\['h'\].*\[3\].*\[1\]"),
        (lambda c, x: ({"h": None}, x), ValueError, r"carry\['h'\].*became None"),
        (lambda c, x: (c | {"g": x}, x), ValueError, r"carry\['g'\] is new"),
        (lambda c, x: ({"h": (c["h"],)}, x), ValueError, r"carry\['h'\] is gone"),
        (lambda c, x: (c, [1.5]), TypeError, r"y\[0\] must be a tensor or None, not float"),
        (lambda c, x: x, TypeError, "a pair"),
        (lambda c, x: (c, x @ c["h"][:2]), RuntimeError, "size"),
    ],
)
def test_a_wrong_body_is_named(place, pure, step, error, message):
    with pytest.raises(error, match=message):
        scan(
            step,
            {"h": torch.ones(3, device=place)},
            torch.ones(2, 3, device=place),
            is_fn_pure=pure,
        )


@pytest.mark.parametrize(
    ("xs", "message"),
    [
        ({"a": torch.ones(2), "b": [torch.ones(3)]}, r"xs\['a'\] has 2 and xs\['b'\]\[0\] has 3"),
        ((torch.ones(2), torch.ones(())), r"xs\[1\] has no dimension"),
        (None, "xs must hold a tensor"),
    ],
)
def test_wrong_inputs_are_named(xs, message):
    with pytest.raises(ValueError, match=message):
        scan(lambda carry, x: (carry, None), None, xs)


def test_an_error_in_the_data_is_raised_and_the_next_scan_works(place):
    table = torch.arange(4.0, device=place)

    def look_up(rows):
        rows = torch.tensor(rows, device=place)
        step = lambda _, row: (None, table.index_select(0, row))  # noqa: E731
        return scan(step, None, rows, is_fn_pure=True)[1].cpu()

    with pytest.raises(IndexError):
        look_up([[1], [7], [2]])
    assert look_up([[1], [3], [2]]).tolist() == [[1], [3], [2]]


def test_autograds_own_checks_hold(place):
    h, xs, w, u = on(place, rnn_inputs())
    pure_scan = lambda *args: scan(*args, is_fn_pure=True)  # noqa: E731
    loss = rnn(pure_scan, h, xs, w, u)[0].sum()
    first = torch.autograd.grad(loss, u, retain_graph=True)
    with pytest.raises(RuntimeError, match="create_graph=True needs is_fn_pure=False"):
        torch.autograd.grad(loss, u, create_graph=True)
    assert_identical(torch.autograd.grad(loss, u), on("cpu", first))
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()

    loss = rnn(pure_scan, h, xs, w, u)[0].sum()
    u.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tensor_that_escapes_a_pure_body_raises(place):
    seen, xs = [], torch.ones(2, 3, device=place)
    scan(lambda _, x: (None, seen.append(x * 2)), None, xs, is_fn_pure=True)
    with pytest.raises(RuntimeError, match="has no values"):
        (seen[0] + 1).tolist()


def test_backward_lets_go_of_what_the_body_captured(place):
    gc.disable()
    try:
        h, xs, w, u = on(place, rnn_inputs())
        derived = u * 2
        alive = weakref.ref(derived)
        loss = rnn(lambda *args: scan(*args, is_fn_pure=True), h, xs, w, derived)[0].sum()
        del derived
        loss.backward()
        assert alive() is None
    finally:
        gc.enable()


def test_checkpointing_the_body_saves_memory(device):
    def train(wrap):
        def body(h):
            for _ in range(8):
                h = h.sin()
            return h

        init = torch.ones(10_000, device=device, requires_grad=True)
        step = lambda h, x: (wrap(body, h) + x, None)  # noqa: E731
        scan(step, init, torch.ones(50, device=device), is_fn_pure=True)[0].sum().backward()

    plain = peak_bytes(lambda: train(lambda body, h: body(h)))
    saving = peak_bytes(lambda: train(lambda body, h: checkpoint(body, h, use_reentrant=False)))
    assert saving < plain / 4


def test_a_full_graph_region_is_not_cut(device):
    def program(scan, *inputs):
        with torch_kiln.compile(full_graph=True):
            results = rnn(scan, *inputs)
            return results, torch.autograd.grad(results[0].sum(), inputs[3], retain_graph=True)

    compare(program, rnn_inputs(), device, True)


def test_transforms_and_compilers_see_the_loop(pure):
    h, xs, w, u = rnn_inputs()

    def loss(implementation, u):
        return rnn(lambda *args: implementation(*args, is_fn_pure=pure), h, xs, w, u)[1].sum()

    expected = torch.func.grad_and_value(lambda u: loss(loop, u))(u)
    assert_same(torch.func.grad_and_value(lambda u: loss(scan, u))(u), expected)
    assert_same(torch.compile(loss, backend="kiln", fullgraph=True)(scan, u), expected[1])


def test_cpu_tensors_need_no_device_and_guard_bytes_stay_out_of_their_memory():
    run_script(
        """
        xs = torch.arange(12.0).view(4, 3).requires_grad_()
        carry, ys = torch_kiln.scan(lambda c, x: (c + x, c * x), xs[0], xs, is_fn_pure=True)
        carry.sum().backward()
        assert xs.flatten().tolist() == list(range(12))
        assert ys[:, 0].tolist() == [0, 0, 18, 81] and xs.grad[:, 0].tolist() == [2, 1, 1, 1]
        assert torch_kiln.metrics.counter_value("KernelLaunch") >= 8
        assert torch._C._get_privateuse1_backend_name() == "privateuseone"
        import os
        if os.fork() == 0:
            xs.sum().backward()
            os._exit(0)
        assert os.wait()[1] == 0
        """,
        KILN_GUARDS=1,
        PYTHONWARNINGS="error::UserWarning",
    )


def test_the_benchmark_agrees_with_eager(capsys):
    capture.main(["--parts", "scan", "--length", "3", "--rounds", "1"])
    assert capsys.readouterr().out.count("Cell, batch") == len(capture.CELLS)


@pytest.mark.parametrize("page", ["scan.md", "backend.md"])
def test_the_manuals_snippets(page):
    variables = {}
    exec("".join(snippets(f"docs/{page}")), variables)
    trained = variables["cell" if page == "scan.md" else "model"]
    assert all(weight.grad.abs().sum() > 0 for weight in trained.parameters())
    assert count("KernelLaunch") > 0
