"""Keeps Dynamo from compiling Kiln's own functions as frames.

Dynamo inlines the containers' into the caller's graph. Where it cannot, because the caller's frame
was given up or a user's function breaks the graph, it would compile each as a frame of its own. One
cache would then serve every lambda, key set and shape in the program, and reach the recompile
limit. In the wrappers around PyTorch's functions it would meet the core, and warn.
"""

import sys
from types import CodeType

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

# Callees too: a function that is applied to every leaf would be compiled again for each.
_RUN_EAGERLY = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
_PASS_THROUGH = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.DEFAULT)


def inline_only(*, compiles_callees: bool = False) -> None:
    """Applies to all the code of the calling module, and does not affect inlining."""
    pending = [sys._getframe(1).f_code]
    while pending:
        code = pending.pop()
        set_code_exec_strategy(code, _PASS_THROUGH if compiles_callees else _RUN_EAGERLY)
        pending += (constant for constant in code.co_consts if isinstance(constant, CodeType))
