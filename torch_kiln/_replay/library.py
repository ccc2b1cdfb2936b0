"""The lessons of one function, which are bounded in number and in bytes."""

from torch_kiln._replay.kinds import Opaque
from torch_kiln._replay.lesson import Lesson, Recording
from torch_kiln._replay.trial import Trial

MAX_LESSONS = 64
MAX_BYTES = 256 << 20


class Recordings(list[Recording], Opaque):
    pass


class Library:
    def __init__(self) -> None:
        self.recordings = Recordings()  # the core tries them in order
        self._lessons: list[Lesson] = []  # the latest first

    def alike(self, trial: Trial) -> list[Lesson]:
        return [each for each in self._lessons if each.trial.signature == trial.signature]

    def keep(self, lesson: Lesson) -> None:
        self._lessons = [lesson, *(each for each in self._lessons if each is not lesson)]
        while len(self._lessons) > 1 and self._is_too_large():
            # One that was never repeated goes first.
            unused = [each for each in self._lessons[MAX_LESSONS // 2 :] if each.recording is None]
            oldest = (unused or self._lessons)[-1]
            self.drop(oldest.recording)
            self._lessons.remove(oldest)

    @property
    def has_room(self) -> bool:
        return len(self.recordings) < MAX_LESSONS // 2

    def _is_too_large(self) -> bool:
        total = sum(each.trial.script.bytes for each in self._lessons)
        return len(self._lessons) > MAX_LESSONS or total > MAX_BYTES

    def drop(self, recording: Recording | None) -> None:
        self.recordings[:] = [each for each in self.recordings if each is not recording]
        for lesson in self._lessons:
            if lesson.recording is recording:
                lesson.recording = None
