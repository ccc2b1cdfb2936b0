import inspect
import re
from html.parser import HTMLParser

import pytest
import torch
from torch.profiler import profile

import torch_kiln
from tests import models
from tests.support import on, run_python, run_script
from torch_kiln import _cli, explain, metrics, sync

pytestmark = pytest.mark.usefixtures("empty_caches")


def here(offset=0):
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + offset}"


@pytest.fixture
def x(device):
    return torch.ones(4, 4).to(device)


def test_each_cut_has_its_cause_and_line(x):
    weights = x.clone().requires_grad_()
    optimizer = torch.optim.SGD([weights])
    sync()
    with explain() as explanation:
        (x + 1).sum().item()
        (x + 2).cpu()
        (x + 3).nonzero()
        _ = x + 4, sync()
        _ = weights.sum().backward(), optimizer.step()
    assert [(cut.cause, cut.line) for cut in explanation.cuts] == [
        ("the host read a value (aten::_local_scalar_dense)", here(-6)),
        ("the host read a value (aten::copy_)", here(-6)),
        ("an operator had to run at once (aten::nonzero)", here(-6)),
        ("sync() was called", here(-6)),
        ("the optimizer's step ended", here(-6)),
    ]
    assert "torch.where" in explanation.cuts[2].advice


CHANGES = {
    "operator": (lambda x: x.sin(), r"operator 3 is aten::sin, while in graph \d+ it is aten::sum"),
    "value": (lambda x: x.sum(1), r"'dim' of aten::sum.dim_IntList is \[1\], while .* is \[0\]"),
    "rank": (lambda x: x[0].sum(0), r"'self' of aten::sum.dim_IntList has rank 1, .* has rank 2"),
    "dtype": (lambda x: x.view(torch.int32).sum(0), r"is int32, while in graph \d+ it is float32"),
    "length": (lambda x: x.sum(0).neg(), r"operator 4 is aten::neg, .* it is missing"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_new_graph_is_told_from_the_nearest_known_one(change, x):
    function, words = CHANGES[change]
    # These were cached before explain() began.
    (x * 2).exp().sum(0).cpu()
    x.tanh().tanh().tanh().cpu()
    with explain() as explanation:
        function((x * 2).exp()).cpu()
    (graph,) = explanation.graphs
    assert re.search(words, graph.cause)
    assert graph.line == f"{__file__}:{function.__code__.co_firstlineno}"
    assert graph.advice in str(explanation)


def test_each_kernel_has_its_cause_and_line(x):
    def work(x, keep):
        hidden = x * x[0]
        return hidden.exp().cpu(), hidden if keep else None

    with explain() as explanation:
        work(x, keep=False)
        work(x[:3], keep=False)
        work(x[:, ::2], keep=False)
    assert [(k.name, k.line, k.cut) for k in explanation.kernels] == [
        ("kiln::mul+exp", here(-8), 0),
        ("kiln::mul+exp", here(-9), 2),
    ]
    assert "is new" in explanation.kernels[0].cause
    assert "needs another variant" in explanation.kernels[1].cause
    assert [cut.is_new_plan for cut in explanation.cuts] == [True, True, True]


def test_a_result_that_is_newly_held_is_named_as_the_cause(x):
    (x * 2).exp().cpu()
    with explain() as explanation:
        held = x * 2
        held.exp().cpu()
    assert "holds on to other results" in explanation.kernels[0].cause


def test_what_ran_unfused_has_its_reason(x):
    with explain() as explanation:
        _ = x.logcumsumexp(0), x.cfloat().exp(), x[:0].sin(), x[:, 1:].add_(x[:, :-1]), sync()
    reasons = {cost.name: cost.cause for cost in explanation.unfused}
    assert "no kernel for this operator" in reasons["aten::_logcumsumexp"]
    assert "complex" in reasons["aten::exp"]
    assert "writes over its own input" in reasons["aten::add_.Tensor"]
    assert {cost.line for cost in explanation.unfused} == {here(-5)}


def test_a_librarys_line_stands_beside_the_users(device):
    model, batch = models.gpt2().to(device), on(device, models.text())
    with explain() as explanation:
        model(**batch).loss.item()
    line = re.escape(here(-1))
    assert any(
        re.fullmatch(line + r" \(in modeling_gpt2.py:\d+\)", k.line) for k in explanation.kernels
    )


def test_explanations_nest_and_end(x):
    with explain() as outer:
        (x + 1).cpu()
        with explain() as inner:
            (x + 1).cpu()
    (x + 1).cpu()
    assert (len(outer.cuts), len(inner.cuts), len(outer.graphs), len(inner.graphs)) == (2, 1, 1, 0)
    assert str(inner).startswith("1 cut, 0 new graphs, 0 new plans, 0 kernels compiled")


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_the_page_stands_alone_and_keeps_names_as_text(x, tmp_path):
    name = '<script>alert("é")<&script>.py'
    with explain() as explanation:
        for _ in range(3):
            exec(
                compile("y = x.logcumsumexp(0).relu(); sync()", name, "exec"),
                {"x": x, "sync": sync},
            )
    explanation.html(tmp_path / "report.html")
    page = Page(tmp_path / "report.html")
    assert name in page.text
    assert "script" not in page.tags
    assert not page.attributes & {"src", "href"}
    assert re.findall(r"step (\d): .*? ms, (\d) kernels? compiled", page.text) == [
        ("1", "1"),
        ("2", "0"),
        ("3", "0"),
    ]
    assert "1 kernel, 1 call of ATen" in page.text
    assert page.tags.count("path") == 1


def test_an_empty_explanation_has_a_report_and_a_page(tmp_path):
    with explain() as explanation:
        pass
    explanation.html(tmp_path / "report.html")
    assert str(explanation) in Page(tmp_path / "report.html").text


def test_kiln_debug_prints_compiles_and_then_cuts(tmp_path):
    source = "for _ in range(2): torch.ones(3, device=torch_kiln.device()).exp().cpu()"
    first = run_script(source, KILN_DEBUG=1, KILN_CACHE_DIR=tmp_path).stderr.splitlines()
    assert re.fullmatch(r"kiln: new graph 1 at <string>:2: it is a new computation.*", first[0])
    assert re.fullmatch(r"kiln: compiled kiln::fill_\+exp at <string>:2 in .* is new", first[1])
    assert len(first) == 2
    second = run_script(source, KILN_DEBUG=2, KILN_CACHE_DIR=tmp_path).stderr
    assert second.count("kiln: cut at <string>:2 because the host read a value") == 2


def test_kiln_run_passes_arguments_and_reports_even_on_failure(tmp_path):
    (tmp_path / "neighbour.py").write_text("STATUS = 3")
    script = tmp_path / "my script.py"
    script.write_text(
        "import sys, torch, neighbour\n"
        "print(sys.argv[1:], torch.ones(2, device='kiln').sum().item())\n"
        "sys.exit(neighbour.STATUS)\n"
    )
    kiln = "import sys; from torch_kiln._cli import main; sys.exit(main())"
    result = run_python("-c", kiln, "run", "--report", tmp_path / "r.html", script, "--report", "x")
    assert (result.returncode, result.stdout) == (3, "['--report', 'x'] 2.0\n")
    assert f"{script}:2" in Page(tmp_path / "r.html").text


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["missing.py"], "there is no file 'missing.py'"),
        (["--report", "no/such/report.html", __file__], "cannot write the file"),
        (["--report", __file__, __file__], "is a script"),
    ],
)
def test_kiln_run_explains_bad_arguments(argv, message, capsys):
    with pytest.raises(SystemExit, match=r"^2$"):
        _cli.main(["run", *argv])
    assert message in capsys.readouterr().err


def test_kernels_have_names_in_the_profiler(x):
    with profile() as profiler:
        (x * 2 + 1).tanh().cpu()
    assert "kiln::mul+add+tanh" in [event.name for event in profiler.events()]


def test_metrics(x):
    assert metrics.counter_value("KernelLaunch") is metrics.metric_data("CompileTime") is None
    _ = x.sort().values.exp().sum().item(), torch_kiln.sync()
    assert {name: metrics.counter_value(name) for name in metrics.counter_names()} == {
        "RecordedOp": 3,
        "MarkStep": 1,
        "ExecuteComputation": 1,
        "UncachedCompile": 1,
        "PlanBuild": 1,
        "PlanVerify": 1,
        "KernelCompile": 1,
        "KernelLaunch": 1,
        "unfused::sort": 1,
        "aten::_local_scalar_dense": 1,
    }
    samples, total, recent = metrics.metric_data("CompileTime")
    assert (samples, [total]) == (1, recent)
    assert len(metrics.metric_names()) == 5
    assert "Counter: unfused::sort: 1\n" in metrics.metrics_report()
    assert "unfused" not in metrics.short_metrics_report()
    assert "aten::_local_scalar_dense" in metrics.short_metrics_report()
    metrics.clear_all()
    assert metrics.metrics_report() == ""
