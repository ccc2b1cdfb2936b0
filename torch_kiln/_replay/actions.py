"""What a replay does, in the form that the core takes."""

import enum
from typing import NamedTuple


class Origin(enum.IntEnum):
    CONSTANT = 0
    FOUND = 1  # a fact's object
    MADE = 2  # one of the script's results
    MADE_SPENT = 3  # the same, with a `grad_fn` whose backward pass has run
    COMPUTED = 4  # a number of the tape


class Reference(NamedTuple):
    origin: Origin
    number: int


NONE = Reference(Origin.CONSTANT, 0)


class Act(enum.IntEnum):
    # Their subject is a segment of the script.
    RUN = 0
    SPLICE = 1  # adds it to the pending trace
    # Their subject is a fact.
    ASSIGN = 2  # puts the value in the fact's place
    RELEASE = 3  # clears it, and releases what it held
    COUNT = 4  # fills a 0-d tensor of the host
    BUMP = 5  # a tensor's version
    REQUIRE_GRADIENT = 6
    STEP = 7  # calls the value with an optimizer
    # It has none.
    END_UPDATE = 8  # cuts, as an optimizer's step does


class Action(NamedTuple):
    act: Act
    subject: int
    value: Reference = NONE


class Reason(NamedTuple):
    """Why a call is not replayed."""

    cause: str
    line: str = ""


class RefusalError(Exception):
    def __init__(self, cause: str, line: str = "") -> None:
        super().__init__(cause, line)
        self.reason = Reason(cause, line)
