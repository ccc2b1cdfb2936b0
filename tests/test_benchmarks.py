import json
import math
import re
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from benchmarks import measure
from benchmarks.__main__ import main
from benchmarks.agreement import DisagreementError, check_agreement
from benchmarks.census import Census, take_census
from benchmarks.chart import draw_chart
from benchmarks.limits import sample_limits
from benchmarks.measure import Samples
from benchmarks.report import Machine, format_duration, format_report, summarize
from benchmarks.runners import RUNNERS, Overheads, kiln_overheads
from benchmarks.survey.architectures import ARCHITECTURES, Architecture
from benchmarks.targets import format_targets
from benchmarks.worker import Turn, fresh_worker
from benchmarks.workloads import COLD_STEPS, LEARNING_STEPS, WORKLOADS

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
    assert cells(report, "gpt2") == [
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


def test_kiln_is_compared_with_the_faster_peer_and_its_losses_show(tmp_path):
    both = rows("bert", eager=9, inductor=8, kiln=1) + rows("mlp", eager=1, inductor=3, kiln=2)
    report = format_report(MACHINE, both)
    assert cells(report, "mlp")[-1] == ["mlp", "0.50x (0.50 to 0.50)"]
    assert cells(report, "geometric mean") == [["geometric mean", "2.00x"]]
    draw_chart(MACHINE, both, tmp_path / "chart.svg")
    assert re.findall(r">(\d\.\d\d)<", (tmp_path / "chart.svg").read_text())[-2:] == [
        "9.00",
        "0.50",
    ]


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
    ],
)
def test_bad_arguments_are_explained(argv, message, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        main(argv)
    assert message in capsys.readouterr().err


def test_the_survey_reports_an_architecture(capsys):
    main(["survey", "--architectures", "bert", "poolformer_s12", "--rounds", "1"])
    report = capsys.readouterr().out
    ((_, agrees, _, cuts, _, new_kernels, _),) = cells(report, "bert")
    assert (agrees, new_kernels) == ("yes", "0")
    assert 1 <= int(cuts) <= 3
    assert cells(report, "aten::native_group_norm")[0][1] == "1"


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
