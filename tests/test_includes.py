from scripts.check_includes import faults


def test_includes_that_point_the_wrong_way_are_named(tmp_path):
    sources = {
        "cpu/good.cpp": '#include <llvm/IR/Type.h>\n#include "graph/graph.h"\n',
        "graph/up.h": '#include "graph/graph.h"\n#include "runtime/context.h"\n',
        "record/deep/outside.cpp": "#include <llvm/IR/Type.h>\n#include <Python.h>\n",
        "runtime/choose_target.cpp": '#include "cuda/cuda_target.h"\n',
        "runtime/stream.cpp": '#include "cuda/driver.h"\n',
        "stray/file.h": "",
    }
    for name, text in sources.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(faults(tmp_path)) == [
        "graph/up.h: graph must not include runtime/context.h",
        "record/deep/outside.cpp: record must not include llvm/IR/Type.h",
        "record/deep/outside.cpp: record must not include Python.h",
        "runtime/stream.cpp: runtime must not include cuda/driver.h",
        "stray/file.h: stray is not in the table of check_includes.py",
    ]
