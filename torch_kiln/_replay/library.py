"""The specializations of one function, which are bounded in number and in bytes."""

from torch_kiln._replay.kinds import Opaque
from torch_kiln._replay.specialization import Recording, Specialization
from torch_kiln._replay.trial import Trial

MAX_SPECIALIZATIONS = 64
MAX_BYTES = 256 << 20


class Recordings(list[Recording], Opaque):
    pass


class Library:
    def __init__(self) -> None:
        self.recordings = Recordings()  # the core tries them in order
        self._specializations: list[Specialization] = []  # the latest first

    def alike(self, trial: Trial) -> list[Specialization]:
        return [each for each in self._specializations if each.trial.signature == trial.signature]

    def keep(self, specialization: Specialization) -> None:
        self._specializations = [
            specialization,
            *(each for each in self._specializations if each is not specialization),
        ]
        while len(self._specializations) > 1 and self._is_too_large():
            # One that has no recording is evicted first.
            unused = [
                each
                for each in self._specializations[MAX_SPECIALIZATIONS // 2 :]
                if each.recording is None
            ]
            oldest = (unused or self._specializations)[-1]
            self.drop(oldest.recording)
            self._specializations.remove(oldest)

    @property
    def has_room(self) -> bool:
        return len(self.recordings) < MAX_SPECIALIZATIONS // 2

    def _is_too_large(self) -> bool:
        total = sum(each.trial.script.bytes for each in self._specializations)
        return len(self._specializations) > MAX_SPECIALIZATIONS or total > MAX_BYTES

    def drop(self, recording: Recording | None) -> None:
        self.recordings[:] = [each for each in self.recordings if each is not recording]
        for specialization in self._specializations:
            if specialization.recording is recording:
                specialization.recording = None
