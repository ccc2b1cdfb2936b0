"""Programs for FBGEMM give its results, or are refused."""

import copy
import gc
import io
import random

import pytest
import torch
from torch import nn

from tests.embeddings import fbgemm_programs as programs
from tests.embeddings.fbgemm_programs import PROGRAMS, ROWS, make, state, step
from tests.embeddings.reference import as_batch, assert_same_state, random_batch, train
from tests.support import assert_identical, on
from torch_kiln.embeddings import TableBatchedEmbeddingBags, fbgemm
from torch_kiln.embeddings.fbgemm import _arguments

RESULTS = torch.load(programs.RESULTS)


@pytest.mark.filterwarnings("ignore:.*read row 0")
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_fbgemms_results(name):
    actual = PROGRAMS[name](fbgemm)
    if name == "names":
        assert actual == RESULTS[name]
    elif name in ("FP32 decay L2", "FP32 decay DECOUPLE"):
        # FBGEMM's CPU code skips the decay of a float32 table with one feature, as the second is.
        ours, theirs, plain = (
            each[1][0][0] for each in (actual, RESULTS[name], RESULTS["FP32 decay NONE"])
        )
        torch.testing.assert_close(ours[0], theirs[0])
        assert torch.equal(theirs[1], plain[1])
        assert not torch.allclose(ours[1], plain[1])
    elif name.startswith("FP16 decay"):
        # The state is float32, but follows weights that may differ in their last bit.
        torch.testing.assert_close(actual, RESULTS[name], rtol=2e-3, atol=2e-3)
    else:
        torch.testing.assert_close(actual, RESULTS[name])


def test_every_argument_has_fbgemms_default_and_place_or_is_accounted_for():
    constructor, forward = RESULTS["signatures"]
    module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen
    ours = programs.signature(module.__init__)
    del ours["others"], ours["rank_local"]
    assert ours.items() <= constructor.items()
    assert list(ours)[:12] == list(constructor)[:12]
    assert constructor.keys() - ours.keys() == _arguments.WITHOUT_EFFECT | _arguments.REFUSED
    assert list(programs.signature(module.forward).items()) == list(forward.items())


def test_fbgemms_checkpoint_loads_if_it_is_of_these_tables():
    saved, expected = RESULTS["checkpoint"]
    saved = {f"0.{key}": value for key, value in saved.items()}
    tables = make(fbgemm, optimizer="OptimType.EXACT_ROWWISE_ADAGRAD")
    nn.Sequential(tables).load_state_dict(saved)
    assert_identical(state(tables), expected)
    for options, message in [
        ({"dims": (4, 8)}, "saved features with the rows and dims"),
        ({"optimizer": "OptimType.EXACT_ADAGRAD"}, "momentum1 for another optimizer"),
    ]:
        other = make(fbgemm, **options)
        with pytest.raises(RuntimeError, match=message):
            nn.Sequential(other).load_state_dict(saved)
        assert_same_state(other, make(fbgemm, **options))


def test_adam_is_adamw_from_the_step_that_is_set():
    """FBGEMM has Adam only on a GPU."""
    tables = make(fbgemm, optimizer="OptimType.ADAM", weight_decay=0.3, beta1=0.8)
    weight = nn.Parameter(tables.split_embedding_weights()[1].clone())
    optimizer = torch.optim.AdamW([weight], lr=0.1, betas=(0.8, 0.999), weight_decay=0.3)
    for turn in range(4):
        if turn == 2:
            tables.set_optimizer_step(40)
            tables.update_hyper_parameters({"beta2": 0.5, "weight_decay": 0.1})
            optimizer.state[weight]["step"].fill_(40)
            optimizer.param_groups[0].update(betas=(0.8, 0.5), weight_decay=0.1)
        weight.grad = torch.randn(5, 4)
        result = tables(*as_batch(*[[]] * 10, *[[row] for row in range(5)]))
        result[:, 16:].backward(weight.grad)
        optimizer.step()
    del optimizer.state[weight]["step"]
    actual = tables.split_embedding_weights()[1], tables.get_optimizer_state()[1]
    torch.testing.assert_close(actual, (weight, optimizer.state[weight]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_without_stochastic_rounding_weights_round_as_pytorch_does(dtype):
    tables = TableBatchedEmbeddingBags([(1, 4003)], lr=1, dtype=dtype, stochastic_rounding=False)
    start = torch.randn(1, 4003).to(dtype)
    tables.load_state_dict({"tables.0.weight": start}, strict=False)
    # Half of these make ties.
    gradient = torch.randint(-9, 9, (1, 4003)) * torch.finfo(dtype).eps / 2
    tables(*as_batch([0])).backward(gradient)
    assert_identical(tables.state_dict()["tables.0.weight"], (start.float() - gradient).to(dtype))


def test_views_keep_their_tables_and_copies_have_their_own():
    tables = make(fbgemm, dims=(3, 5), weights_precision="SparseType.BF16", gradient_clipping=True)
    file = io.BytesIO()
    torch.save(tables, file)
    file.seek(0)
    copies = copy.deepcopy(tables), torch.load(file, weights_only=False)
    batch = random_batch(random.Random(0), ROWS, 3)
    views = tables.split_embedding_weights()
    for each in (tables, *copies):
        train(each, *batch)
    del tables
    gc.collect()
    for each in copies:
        assert_identical(each.split_embedding_weights(), views)


@pytest.mark.parametrize("how", ["compiled", "on the device"])
def test_all_options_at_once(how, device):
    outcomes = []
    for is_plain in (True, False):
        place = "cpu" if is_plain or how == "compiled" else device
        tables = make(fbgemm, gradient_clipping=True, device=torch.device(place))
        call = tables
        if not is_plain and how == "compiled":
            call = torch.compile(tables, backend="aot_eager", fullgraph=True)
        batch = on(place, as_batch([1, 2], [], [3, 3, 6], [0], [4, 1], [2]))
        weights = torch.linspace(1, 2, 9).to(place).requires_grad_()
        flags = torch.tensor([1, 0, 1], device=place)
        result = train(call, *batch, weights, flags, [[2, 1], [0, 1], [2, 0]])
        assert result.device.type == tables.current_device.type == torch.device(place).type
        outcomes.append(on("cpu", (result, weights.grad, state(tables))))
    torch.testing.assert_close(*outcomes)


def test_stray_ids_warn_once_and_leave_the_batch_alone():
    tables, (indices, offsets) = make(fbgemm), as_batch([1, 7], [], [3])
    with pytest.warns(UserWarning, match="has the id 7.* read row 0") as caught:
        step(tables, indices, offsets), step(tables, indices, offsets)
    assert len(caught) == 1
    assert indices.tolist() == [1, 7, 3]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"optimizer": "OptimType.LAMB"}, NotImplementedError, "optimizer=LAMB, only EXACT_SGD"),
        ({"weights_precision": "SparseType.INT8"}, NotImplementedError, "weights_precision=INT8"),
        ({"output_dtype": "SparseType.INT8"}, NotImplementedError, "output_dtype=INT8"),
        ({"weight_decay_mode": "WeightDecayMode.COUNTER"}, NotImplementedError, "mode=COUNTER"),
        ({"max_norm": 1.0}, NotImplementedError, "max_norm=1.0"),
        ({"device": torch.device("cuda")}, NotImplementedError, "device cannot be"),
        ({"device": 0}, NotImplementedError, "device cannot be 0"),
        ({"lr": 0.1}, TypeError, "no argument 'lr'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        make(fbgemm, **options)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"batch_size_per_feature_per_rank": [[1], [2]]}, ValueError, "each of the 3 features"),
        ({"batch_size_per_feature_per_rank": [[1], [1], [0, 1]]}, ValueError, "of one length"),
        ({"batch_size_per_feature_per_rank": [[1], [1], [2]]}, ValueError, "the 4 offsets"),
        ({"batch_size_per_feature_per_rank": [[4], [-1], [0]]}, ValueError, "no negative size"),
        ({"feature_requires_grad": torch.ones(2)}, ValueError, "each of the 3 features"),
        ({"vbe_output": torch.ones(20)}, NotImplementedError, "vbe_output"),
        ({"indices": torch.tensor([9, -1, 0])}, IndexError, "has the id -1"),
    ],
)
def test_a_bad_call_changes_nothing(options, error, message):
    tables = make(fbgemm)
    batch = {"indices": torch.arange(3), "offsets": torch.arange(4)}
    with pytest.raises(error, match=message):
        step(tables, per_sample_weights=torch.ones(3), **batch | options)
    with pytest.raises(NotImplementedError, match="lower_bound cannot be set"):
        tables.update_hyper_parameters({"lr": 5, "lower_bound": 1})
    assert tables.get_learning_rate() == 0.1
    assert_same_state(tables, make(fbgemm))
