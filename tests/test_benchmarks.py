import importlib
import json
import math
import os
import re
import sys
from contextlib import contextmanager
from functools import partial

import numpy as np
import pytest
import torch
import transformers

from benchmarks import decoding, measure, programs
from benchmarks.__main__ import main
from benchmarks.agreement import DisagreementError, check_agreement, check_cosines
from benchmarks.cache import cached
from benchmarks.census import Census, take_census
from benchmarks.chart import draw_chart
from benchmarks.decoding.in_kiln import check_greedy, quantize, unpack_int4, weight_bytes
from benchmarks.decoding.llama_cpp import TOOLS
from benchmarks.decoding.perplexity import perplexity
from benchmarks.decoding.report import Width
from benchmarks.limits import sample_limits
from benchmarks.measure import Samples
from benchmarks.precision import with_autocast, with_bfloat16_model
from benchmarks.predictor import Predictor
from benchmarks.report import Machine, format_duration, format_report, summarize
from benchmarks.runners import RUNNERS, Overheads, Runner, kiln_overheads
from benchmarks.steps import inference
from benchmarks.survey.architectures import ARCHITECTURES, Architecture
from benchmarks.targets import format_targets
from benchmarks.worker import Turn, fresh_worker
from benchmarks.workloads import BREADTH, COLD_STEPS, LEARNING_STEPS, WORKLOADS

MACHINE = Machine("Some CPU", 2, "2.14.1", flops=100e9, bandwidth=10e9)
EXPECTED = np.array([0.0, -100.0])


def test_tolerance_scales_with_the_largest_magnitude():
    check_agreement("kiln", np.array([0.09, -100.0]), EXPECTED, 1e-3)
    with pytest.raises(DisagreementError, match=r"kiln differs from eager by 0\.11, and 0\.1 is"):
        check_agreement("kiln", np.array([0.11, -100.0]), EXPECTED, 1e-3)


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (np.array([np.nan, -100.0]), EXPECTED, "kiln gave NaN"),
        (EXPECTED, np.array([0.0, np.inf]), "eager gave NaN or infinity"),
        (EXPECTED[None], EXPECTED, r"kiln gave float64 of shape \(1, 2\)"),
        (EXPECTED.astype(np.float32), EXPECTED, "kiln gave float32"),
    ],
)
def test_results_that_cannot_be_compared_disagree(actual, expected, message):
    with pytest.raises(DisagreementError, match=message):
        check_agreement("kiln", actual, expected, 1e-3)


def test_embeddings_agree_by_their_cosines():
    actual, expected = np.array([[3.0, 4.0], [0.0, 2.0]]), np.array([[1.0, 0.0], [0.0, 7.0]])
    assert check_cosines("kiln", actual, expected, 0.5) == pytest.approx([0.6, 1])
    with pytest.raises(DisagreementError, match=r"is 0\.600, and at least 0\.700 is needed"):
        check_cosines("kiln", actual, expected, 0.3)
    for broken, message in ((0, r"is 0\.000"), (np.nan, "kiln gave NaN")):
        with pytest.raises(DisagreementError, match=message):
            check_cosines("kiln", actual * broken, expected, 0.5)


def cells(report, first_word):
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in report.splitlines())
    return [row for row in rows if row[:1] == [first_word]]


def test_report_gives_medians_and_pairs_the_rounds():
    limits = [(100e9, 10e9)] * 3
    samples = {
        "eager": Samples([1, 2, 9], [[4, 4, 50], [8, 8, 8], [6, 6, 6]], 100 * 2**20, None, limits),
        "kiln": Samples([3, 30, 4], [[2, 2, 2], [2, 2, 90], [4, 4, 4]], 80 * 2**20, None, limits),
    }
    census = Census(flops=150 * 10**9, least_bytes=10**9, peak_bytes=0)
    report = format_report(MACHINE, summarize("gpt2", samples, census))
    assert report.startswith("Some CPU, 2 threads, PyTorch 2.14.1: an FMA peak of 100 GFLOP/s")
    assert cells(report, "gpt2")[:2] == [
        ["gpt2", "eager", "2.00 s", "6.00 s", "", "25%", "100 MiB"],
        ["gpt2", "kiln", "4.00 s", "2.00 s", "2.00x (1.50 to 4.00)", "75%", "80 MiB"],
    ]


def rows(name, replayed_calls=4, **seconds):
    """Of one round of four steps. In a runner's name, _ stands for -."""
    overheads = Overheads(0, 0, 0, 0, replayed_calls=replayed_calls)
    samples = {
        runner.replace("_", "-"): Samples([1], [[each] * 4], overheads=overheads)
        for runner, each in seconds.items()
    }
    return summarize(name, samples, None)


def test_kiln_is_compared_with_the_faster_peer_and_its_losses_show():
    both = rows("bert", eager=9, inductor=8, kiln=1) + rows("mlp", eager=1, inductor=3, kiln=2)
    report = format_report(MACHINE, both)
    assert cells(report, "mlp")[3] == ["mlp", "0.50x (0.50 to 0.50)"]
    assert cells(report, "geometric mean") == [["geometric mean", "2.00x"]]


def test_the_headline_is_over_each_models_best_peer_and_leaves_out_the_stencil(tmp_path):
    every = [
        *rows("bert", eager=9, inductor=8, openvino=4, kiln=2, kiln_replay=1),
        *rows("llama", eager=9, inductor_max=1, kiln_backend=0.1, kiln=4),
        *rows("stencil", eager=900, kiln=1),
    ]
    report = format_report(MACHINE, every)
    assert cells(report, "llama")[-1][1:4] == ["inductor-max", "0.25x (0.25 to 0.25)", ""]
    assert cells(report, "geometric mean of 2 of 11")[0][2:] == ["0.71x", "4.00x", "1.00x"]
    draw_chart(MACHINE, every, tmp_path / "chart.svg")
    chart = (tmp_path / "chart.svg").read_text()
    assert re.findall(r">(\d\.\d\d)<", chart) == ["2.00", "0.25", "4.00"]
    assert re.findall(r">(\w+ \(.*\))<", chart) == ["bert (openvino)", "llama (inductor-max)"]


def test_targets_are_judged_against_each_peer_at_its_best():
    (table,) = format_targets(
        rows("mlp-small", eager=9, jax=8, jax_one_core=4, kiln_replay=1)
        + rows("policy", eager=9, jax=1, jax_one_core=3, kiln_replay=2)
        + rows("pinn", eager=9, jax=4, kiln_replay=1)
        + rows("rnn", eager=9, eager_fused=2, kiln=2)
    )
    assert [line[1:] for line in cells(table, "kiln-replay over jax")] == [
        ["policy", "0.50x (0.50 to 0.50)", "0.90x", "MISSED"],
        ["pinn", "4.00x (4.00 to 4.00)", "0.90x", "met"],
        ["geometric mean", "2.00x", "1.20x", "met"],
    ]
    assert cells(table, "kiln-replay over jax-one-core")[0][1] == "mlp-small"
    assert cells(table, "kiln over eager-fused")[0][1::3] == ["rnn", "MISSED"]


def test_the_engines_target_is_over_the_faster_engine():
    (table,) = format_targets(
        rows("minilm-1x16", eager=9, onnxruntime=8, onnxruntime_fused=4, openvino=5, kiln_replay=1)
        + rows("minilm-8x128", eager=9, onnxruntime=8, openvino=1, kiln_replay=2)
        + rows("resnet50-1", eager=9, onnxruntime=2, openvino=3, kiln_replay=2)
        + rows("vit-base-1", eager=9, onnxruntime=9, openvino=8, kiln_replay=1)
    )
    assert cells(table, "kiln-replay over onnxruntime-fused")[0][1::3] == ["minilm-1x16", "met"]
    assert cells(table, "kiln-replay over openvino")[0][1::3] == ["minilm-8x128", "MISSED"]
    (mean,) = cells(table, "kiln-replay over onnxruntime or openvino")
    assert mean[1:] == ["geometric mean", "2.00x", "1.15x", "met"]


def test_breadth_is_judged_against_inductor_wherever_that_can_run():
    def mean(*without_inductor):
        own = [
            row
            for name in BREADTH
            for row in rows(name, eager=6, inductor=4, kiln=2)
            if row.runner != "inductor" or name not in without_inductor
        ]
        return [line[2::2] for line in cells(*format_targets(own), "kiln over eager or inductor")]

    assert mean("pinn-float64") == [[f"{2 * 1.5 ** (1 / len(BREADTH)):.2f}x", "met"]]
    assert mean("pinn-float64", "gcn") == []


def test_memory_and_cold_start_are_judged_against_eagers():
    def costs(cold_seconds, tensor_bytes):
        samples = {
            "eager": Samples([1], [[1]], tensor_bytes=100),
            "kiln": Samples([cold_seconds], [[1]], tensor_bytes=tensor_bytes),
        }
        return cells(*format_targets(summarize("gcn", samples, None)), "gcn")[0][1:]

    assert costs(1.5, 100) == ["1.00x", "met", "+0.50 s", "MISSED"]
    assert costs(0.5, 101) == ["1.01x", "MISSED", "-0.50 s", "met"]


def test_quantized_embeddings_must_be_as_near_to_float32s_as_the_peers():
    own = rows("minilm-1x16-int8", eager=9, onnxruntime=1, kiln=1, kiln_replay=1)
    for row, cosines in zip(own, ([1], [0.9, 0.96], [0.88, 1], [0.92, 0.92]), strict=True):
        row.samples.cosines = cosines
    assert [line[1:] for line in cells(format_targets(own)[-1], "minilm-1x16-int8")] == [
        ["onnxruntime", "0.93000", "0.90000", ""],
        ["kiln", "0.94000", "0.88000", "met"],
        ["kiln-replay", "0.92000", "0.92000", "MISSED"],
    ]


def test_a_row_that_was_not_replayed_says_so_and_meets_no_target():
    both = [
        *rows("mlp", replayed_calls=4, eager=9, inductor_step=8, kiln_replay=1),
        *rows("rnn", replayed_calls=1, eager=9, inductor_step=8, kiln_replay=1),
    ]
    report = format_report(MACHINE, both)
    assert cells(report, "mlp")[-1][1] == "kiln-replay"
    assert cells(report, "rnn")[-1][1] == "kiln-replay, NOT REPLAYED"
    assert "replayed: mlp 100.0%, rnn 25.0%" in report
    targets = cells(*format_targets(both), "kiln-replay over inductor-step")
    assert [line[-1] for line in targets] == ["met", "NOT REPLAYED"]


def test_recording_is_what_the_cuts_leave_of_the_steps():
    overheads = Overheads(plans=2, plan_seconds=0.01, cut_seconds=2.98, shape_probes=0, cuts=3)
    samples = {"eager": Samples([9], [[1, 1]]), "kiln": Samples([1], [[1, 2]], overheads=overheads)}
    report = format_report(MACHINE, summarize("bert-shapes", samples, None))
    assert "5.00 ms of planning and 10.00 ms of recording, with 1.5 cuts; 2 plans" in report


def test_census_counts_arithmetic_old_tensors_and_new_ones():
    left, right = torch.ones(2, 3), torch.ones(3, 5)
    census = take_census(lambda: right.add_((left @ right).exp()[0]))
    assert census == Census(flops=60, least_bytes=4 * (6 + 15 + 15), peak_bytes=2 * 4 * 10)


def test_the_hardwares_limits_can_be_measured():
    assert all(0 < limit < math.inf for limit in sample_limits())


@pytest.mark.parametrize(
    ("seconds", "text"),
    [(61.5, "61.50 s"), (0.25, "250.00 ms"), (1.5e-6, "1.50 us"), (8e-7, "0.80 us")],
)
def test_durations_get_a_fitting_unit(seconds, text):
    assert format_duration(seconds) == text


def fake_workers(monkeypatch, result=lambda workload, runner, steps_taken: 1.0):
    """Replaces the processes with ones whose steps take 2 s. Returns the log of their turns."""
    log = []

    @contextmanager
    def fake_worker(workload, runner, inductor_cache):
        steps_taken = 0

        def take_turn(steps):
            nonlocal steps_taken
            steps_taken += steps
            log.append(runner)
            return Turn([2.0] * steps, np.array(result(workload, runner, steps_taken)), 2**20, None)

        yield take_turn

    monkeypatch.setattr(measure, "fresh_worker", fake_worker)
    monkeypatch.setattr(measure, "sample_limits", lambda: (1.0, 1.0))
    return log


def test_runners_take_turns_and_inductor_starts_once(monkeypatch):
    log = fake_workers(monkeypatch)
    everyone = ["eager", "inductor", "kiln"]
    samples = measure.measure("stencil", everyone, rounds=2, cold_starts=2)
    assert log == ["eager", "kiln", *everyone, *everyone, *reversed(everyone)]
    assert [own.cold_seconds for own in samples.values()] == [[6, 6], [6], [6, 6]]


def test_late_disagreement_fails_the_run_and_keeps_the_other_workloads(monkeypatch, tmp_path):
    def result(workload, runner, steps_taken):
        return 2.0 if (workload, runner) == ("bert", "kiln") and steps_taken > 10 else 1.0

    fake_workers(monkeypatch, result)
    path = tmp_path / "results.json"
    with pytest.raises(SystemExit, match="bert failed: kiln differs from eager by 1"):
        main(["--workloads", "bert", "record-add", "--runners", "kiln", "--json", str(path)])
    rows = json.loads(path.read_text())["rows"]
    assert [(row["workload"], row["runner"], row["steady_seconds"]) for row in rows] == [
        ("record-add", "eager", 0.001),
        ("record-add", "kiln", 0.001),
    ]


def test_a_run_keeps_an_earlier_ones_other_workloads(monkeypatch, tmp_path):
    def run(*argv):
        main([*argv, "--rounds", "1", "--json", str(path)])
        return json.loads(path.read_text())["rows"]

    fake_workers(monkeypatch)
    path = tmp_path / "results.json"
    first = run("--workloads", "record-add", "record-relu", "--runners", "kiln")
    second = run("--workloads", "record-add", "--runners", "eager", "--earlier", str(path))
    assert second == [*first[2:], first[0]]


def test_what_needs_a_missing_module_is_skipped(monkeypatch, capsys):
    log = fake_workers(monkeypatch)
    for module in ("jax", "stable_baselines3"):
        monkeypatch.setitem(sys.modules, module, None)
    main(["reads", "--workloads", "ppo", "pinn", "--runners", "jax", "--rounds", "1"])
    report, notes = capsys.readouterr()
    assert set(log) == {"eager"}
    assert not cells(report, "ppo")
    assert "skipping ppo: install the `bench` extra for stable_baselines3" in notes
    assert "skipping jax: install the `bench` extra for jax" in notes


@pytest.mark.parametrize("name", ["policy", "pinn", "metrics"])
def test_small_steps_train_and_agree_with_eager(name):
    def results(runner):
        torch.manual_seed(0)
        step = WORKLOADS[name].make_step(RUNNERS[runner])
        return np.stack([step().cpu().numpy() for _ in range(3)]).reshape(3, -1)

    expected = results("eager")
    assert expected[2, 0] < expected[0, 0]
    for runner in ("eager-fused", "kiln"):
        check_agreement(runner, results(runner), expected, 1e-5)


@pytest.mark.parametrize("name", ["gat-batches", "radiation", "periodic"])
def test_steps_of_other_kinds_agree_with_eager(name):
    def results(runner):
        torch.manual_seed(0)
        step = WORKLOADS[name].make_step(RUNNERS[runner])
        return np.stack([step().cpu().numpy() for _ in range(2)])

    check_agreement("kiln", results("kiln"), results("eager"), WORKLOADS[name].tolerance)


def test_a_losing_program_is_shrunk_and_listed(monkeypatch, capsys):
    monkeypatch.setattr(programs, "LEAST_SECONDS", -math.inf)
    monkeypatch.setattr(programs, "LOSING", math.inf)
    monkeypatch.setattr(programs, "draw_program", lambda *_: [("unary", 0), ("with_scalar", 0)])
    main(["programs", "--seed", "5", "--programs", "1"])
    report = capsys.readouterr().out
    assert re.match(r"Program 5 \(with_scalar\) has .*:\n    \w+\(\w+\[[\d, ]+\], .*\)\n\n", report)
    assert [cells(report, kind)[0][-1] for kind in ("unary", "with_scalar")] == ["0", "1"]


@pytest.mark.parametrize("name", ["policy", "pinn", "rnn", "replay-add"])
def test_the_replaying_runner_replays_once_it_is_timed(name):
    def first_timed_step(runner):
        torch.manual_seed(0)
        step = WORKLOADS[name].make_step(RUNNERS[runner])
        for _ in range(COLD_STEPS + LEARNING_STEPS):
            step()
        before = kiln_overheads()
        return step().cpu().numpy(), kiln_overheads().since(before).replayed_calls

    (expected, _), (actual, replayed) = map(first_timed_step, ("eager", "kiln-replay"))
    check_agreement("kiln-replay", actual, expected, 1e-5)
    assert replayed == WORKLOADS[name].calls_per_step


def tiny_encoder():
    config = transformers.BertConfig(
        vocab_size=32, hidden_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    inputs = [torch.arange(8).view(2, 4), torch.arange(8, 16).view(2, 4)]
    return Predictor("tiny", lambda: transformers.BertModel(config), "last_hidden_state", inputs)


def test_an_engine_is_loaded_once_and_gets_the_inputs_in_turn():
    loaded = []
    runner = Runner(engine=lambda predictor: loaded.append(predictor.name) or np.sum)
    step = inference(runner, tiny_encoder())
    assert [step() for _ in range(3)] == [28, 92, 28]
    assert loaded == ["tiny"]


@pytest.mark.parametrize("runner", ["eager", "kiln-replay"])
@pytest.mark.parametrize("change", [with_bfloat16_model, with_autocast])
def test_the_precision_runners_compute_in_bfloat16(change, runner):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    model = partial(transformers.ResNetForImageClassification, config)
    predictor = Predictor("tiny", model, "logits", torch.randn(2, 1, 3, 16, 16).unbind())
    wide, narrow = (
        inference(each, predictor) for each in (RUNNERS["eager"], change(RUNNERS[runner]))
    )
    for _ in range(COLD_STEPS + LEARNING_STEPS):
        actual = narrow().cpu()
        assert actual.dtype == torch.bfloat16
        check_agreement(runner, actual.float().numpy(), wide().numpy(), 5e-2)


def test_a_cached_file_is_written_once_and_never_by_halves(monkeypatch, tmp_path):
    def interrupted(path):
        path.write_text("ha")
        raise KeyboardInterrupt

    monkeypatch.setenv("KILN_BENCH_CACHE", str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        cached("model", interrupted)
    path = cached("model", lambda path: path.write_text("half and half"))
    assert cached("model", interrupted).read_text() == "half and half"
    assert [*tmp_path.glob("*/*")] == [path]


def test_the_engines_telemetry_is_off():
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    with pytest.raises(ImportError, match="halted"):
        importlib.import_module("openvino_telemetry")


def tiny_llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=32, num_hidden_layers=1, initializer_range=1.0, eos_token_id=None, **sizes
    )
    return transformers.LlamaForCausalLM(config).eval()


def test_perplexity_scores_the_second_half_of_each_chunk():
    model, chunks = tiny_llama(), torch.randint(32, (3, 8))
    # As in llama-perplexity, the token just after the middle is the first to be predicted.
    labels = chunks.masked_fill(torch.arange(8) <= 4, -100)
    expected = model(input_ids=chunks, labels=labels).loss.exp().item()
    assert perplexity(model, chunks) == pytest.approx(expected, rel=1e-4)


def test_generated_tokens_must_be_eagers_choices():
    model = tiny_llama()
    (tokens,) = model.generate(torch.tensor([[1, 2]]), max_new_tokens=4)
    check_greedy(model, tokens, 4)
    tokens[-1] = model(tokens[None, :-1]).logits[0, -1].argmin()
    with pytest.raises(DisagreementError, match="new token 3 is"):
        check_greedy(model, tokens, 4)


def test_a_quantized_model_is_weighed_as_stored_and_unpacks_to_the_same_values():
    model, x = tiny_llama(), torch.randn(3, 64)
    quantize(model, 4)
    # Seven layers with a scale and a zero for each group, one table with a scale for each row,
    # and three norms.
    layers, table = 7 * (64 * 64 // 2 + 64 * 2 * 8), 32 * (64 + 4)
    assert weight_bytes(model) == pytest.approx(layers + table + 3 * 64 * 4, abs=32)
    layer = model.model.layers[0].mlp.up_proj
    expected = layer(x)
    unpack_int4(layer)
    torch.testing.assert_close(layer(x), expected, rtol=1e-4, atol=1e-4)


def test_decoding_is_judged_against_llama_cpp_at_its_faster_setting():
    def width(bits, replayed_share, resident_bytes, *seconds):
        runners = zip(("kiln", "llama.cpp", "llama.cpp-flash"), seconds, strict=True)
        samples = {runner: Samples(steady_seconds=[[each]]) for runner, each in runners}
        return Width(bits, "float32", 100, {"decoding": samples}, replayed_share, resident_bytes)

    widths = [
        width(16, 1.0, (200, 200), 1, 8, 9),
        width(8, 1.0, (100, 115), 2, 4, 1),
        width(4, 0.5, (100, 120), 1, 2, 3),
    ]
    report = decoding.format_report(widths, None)
    assert [[*line[1:5], line[5][:5], line[-1]] for line in cells(report, "decoding")] == [
        ["16 bits", "128.0", "16.0", "llama.cpp F16", "8.00x", "met"],
        ["8 bits", "64.0", "128.0", "llama.cpp-flash Q8_0", "0.50x", "MISSED"],
        ["4 bits", "128.0", "64.0", "llama.cpp Q4_0", "2.00x", "NOT REPLAYED"],
        ["geometric mean", "", "", "", "2.00x", "NOT REPLAYED"],
    ]
    assert [cells(report, f"{bits} bits")[0][-1] for bits in (16, 8, 4)] == ["", "met", "MISSED"]


def test_llama_cpp_must_be_built_for_this_cpu(tmp_path, capsys):
    (tmp_path / "bin").mkdir()
    for tool in TOOLS:
        (tmp_path / "bin" / tool).touch()
    (tmp_path / "CMakeCache.txt").write_text("GGML_NATIVE:BOOL=OFF\n")
    with pytest.raises(SystemExit, match=r"^2$"):
        main(["decoding", "--llama-cpp", str(tmp_path)])
    assert "set GGML_NATIVE=ON" in capsys.readouterr().err


def test_threads_serve_eagers_answers_and_leave_the_thread_count(capsys):
    threads = torch.get_num_threads()
    main(["threads", "--runners", "kiln", "--rounds", "1", "--requests", "1"])
    report = capsys.readouterr().out
    assert [len(cells(report, runner)) for runner in ("eager", "kiln")] == [1, 1]
    assert torch.get_num_threads() == threads


def test_real_workers_agree_and_keep_their_state_between_turns():
    with fresh_worker("stencil", "eager") as eager, fresh_worker("stencil", "kiln") as kiln:
        after_one, after_two = eager(1).last_result, eager(1).last_result
        actual = kiln(2).last_result
    check_agreement("kiln", actual, after_two, 1e-5)
    with pytest.raises(DisagreementError):
        check_agreement("kiln", actual, after_one, 1e-5)


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--rounds", "0"], "at least 1, got '0'"),
        (["--workloads", "gpt5"], "invalid choice: 'gpt5'"),
        (["--json", "no/such/folder.json"], "not a file in an existing folder"),
        (["--earlier", __file__], "cannot read figures from"),
        (["decoding", "--llama-cpp", "no/such"], "not llama.cpp's build: no CMakeCache.txt"),
    ],
)
def test_bad_arguments_are_explained(argv, message, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(argv)
    assert message in capsys.readouterr().err


def test_the_survey_reports_an_architecture(capsys):
    main(["survey", "--architectures", "bert", "convbert", "--rounds", "1"])
    report = capsys.readouterr().out
    ((_, agrees, _, cuts, _, new_kernels, _),) = cells(report, "bert")
    assert (agrees, new_kernels) == ("yes", "0")
    assert 1 <= int(cuts) <= 3
    assert cells(report, "aten::im2col")[0][1] == "1"


class Faulty(torch.nn.Linear):
    def __init__(self, fault):
        super().__init__(8, 8)
        self.fault = fault

    def forward(self, x):
        return self.fault(super().forward(x))


@pytest.mark.parametrize(
    "fault",
    [
        lambda y: y if y.is_cpu else y * 1.001,
        lambda y: y if y.is_cpu else 2 * y - y.detach(),
        torch.nn.functional.dropout,
        lambda y: y * 0,
    ],
    ids=["wrong", "wrong gradient", "random", "degenerate"],
)
def test_the_survey_fails_unless_it_can_show_agreement(fault, monkeypatch):
    faulty = Architecture(lambda: Faulty(fault), lambda batch, _: {"x": torch.randn(batch, 8)})
    monkeypatch.setitem(ARCHITECTURES, "faulty", faulty)
    with pytest.raises(SystemExit, match="faulty differs from eager"):
        main(["survey", "--architectures", "faulty", "--rounds", "1"])
