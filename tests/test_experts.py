"""Grouped matmuls, and the mixtures of experts that are made of them."""

import pytest
import torch
import transformers

import torch_kiln
from tests.support import (
    EXACT,
    assert_identical,
    assert_same,
    check,
    count,
    integers,
    leaves,
    on,
    unfused,
    with_gradients,
)
from torch_kiln import metrics

GROUPS, SPLIT = 4, 72
# The sizes of the two operands, by the dimension that the offsets split.
FORMS = {
    "rows": ((SPLIT, 24), (GROUPS, 24, 40)),
    "columns": ((GROUPS, 16, 24), (24, SPLIT)),
    "k": ((16, SPLIT), (SPLIT, 40)),
}


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


def transposed(x):
    return x.mT.contiguous().mT


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("layout", [torch.clone, transposed])
@pytest.mark.parametrize("form", [*FORMS, "none"])
def test_each_form_and_its_gradients_run_without_a_cut(form, layout, dtype):
    sizes = FORMS.get(form, ((GROUPS, 16, 24), (GROUPS, 24, 40)))
    operands = leaves(*(layout(integers(*each).to(dtype)) for each in sizes))

    def matmul(left, right, ends):
        return torch._grouped_mm(left, right, None if form == "none" else ends).float()

    check(with_gradients(matmul), *operands, offsets(3, 3, 17, SPLIT), **EXACT)
    assert (count("ExecuteComputation"), count("ShapeProbe"), unfused()) == (1, 0, {})


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "ends",
    [(0, 0, 0, SPLIT), (60, 10, 30, SPLIT), (SPLIT, 20, 21, 5), (-60, -1000, 2**31 - 1, -(2**31))],
    ids=["empty", "going back", "ending early", "outside"],
)
def test_offsets_slice_as_in_eager_and_each_element_is_finished_once(form, ends):
    left, right = (integers(*each) for each in FORMS[form])
    total = torch.ones_like(torch._grouped_mm(left, right, offsets(*ends)))

    def accumulate(total, *arguments):
        return total.add_(torch._grouped_mm(*arguments))

    check(accumulate, total, left, right, offsets(*ends), **EXACT)
    assert count("KernelLaunch") == 1


def test_rows_past_the_last_offset_are_zeros_and_are_not_read(device):
    left, right = integers(100, 8), integers(2, 8, 600)
    left[30:] = torch.nan
    result = torch._grouped_mm(*on(device, (left, right, offsets(10, 30))))
    assert_identical(result[:30], torch._grouped_mm(left, right, offsets(10, 30))[:30])
    assert_identical(result[30:], torch.zeros(70, 600))


def test_a_result_has_eagers_padded_rows():
    right = transposed(integers(2, 8, 5))
    assert check(torch._grouped_mm, integers(6, 8), right, offsets(2, 6)).stride() == (8, 1)


def test_new_offsets_plan_nothing_and_new_sizes_compile_nothing():
    right = integers(3, 8, 16)

    def run(*ends):
        check(lambda *x: torch._grouped_mm(*x).relu(), integers(ends[-1], 8), right, offsets(*ends))

    run(2, 4, 40)
    metrics.clear_all()
    run(0, 39, 40)
    assert count("PlanBuild") == 0
    for rows in (41, 50, 300):
        run(7, 9, rows)
    assert (count("KernelCompile"), count("ShapeProbe")) == (0, 0)


@pytest.mark.parametrize(
    ("left", "right", "ends", "message"),
    [
        (integers(4, 8), integers(2, 8, 8), None, "Have to provide offsets"),
        (integers(4, 8), integers(2, 8, 8), offsets(1, 2, 4), "batch sizes have to match"),
        (integers(4, 8), integers(2, 8, 8), offsets(1, 4).long(), "have to be int32"),
        (integers(4, 8), integers(2, 4, 8), offsets(1, 4), "contraction dimension"),
        (integers(4, 6), integers(2, 6, 8), offsets(1, 4), "multiple of 16 bytes"),
        (integers(4, 8).half(), integers(2, 8, 8), offsets(1, 4), "same dtype"),
        (integers(4, 8), integers(4, 8), offsets(1, 8), "cannot be multiplied"),
    ],
)
def test_eagers_errors(left, right, ends, message, device):
    for place in ("cpu", device):
        with pytest.raises(RuntimeError, match=message):
            torch._grouped_mm(*on(place, (left, right, ends))).cpu()


def test_bits_do_not_depend_on_the_number_of_threads(device):
    ends = offsets(1, 40, 100, 103, 180, 900)
    inputs = on(device, (*leaves(torch.randn(900, 96), torch.randn(6, 96, 72)), ends))
    threads, results = torch.get_num_threads(), []
    try:
        for each in (1, 2, 5):
            torch.set_num_threads(each)
            results.append(on("cpu", with_gradients(torch._grouped_mm)(*inputs)))
    finally:
        torch.set_num_threads(threads)
    assert_identical(results[1:], results[:1] * 2)


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_an_unmodified_mixture_takes_one_cut(kind, device):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "moe_intermediate_size": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    experts = {"num_local_experts": 6, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=50, num_hidden_layers=2, **sizes | heads | experts
    )
    model = transformers.AutoModel.from_config(config)

    def step(tokens):
        model.to(tokens.device).zero_grad()
        output = model(tokens).last_hidden_state
        output.sin().sum().backward()
        return [output, *(each.grad for each in model.parameters())]

    first, second = (torch.randint(50, (2, length)) for length in (9, 14))
    expected = step(second)
    model.zero_grad()
    on("cpu", step(first.to(device)))
    metrics.clear_all()
    actual = step(second.to(device))
    torch_kiln.sync()
    assert count("ExecuteComputation") == 1
    assert "_grouped_mm" not in unfused()
    assert_same(actual, expected, rtol=1e-4, atol=1e-4)
