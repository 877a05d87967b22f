"""The `regex` verifier: whether a reply matches a pattern, which may also capture the answer."""

import regex
from pydantic import Field, field_validator

from driftline.core.records import Task, Verdict
from driftline.scorers.base import NO_ANSWER, NO_GOLD, Verifier


class Pattern(Verifier):
    pattern: str = Field(min_length=1)
    full: bool = False
    timeout: float = Field(default=5.0, gt=0)

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            regex.compile(pattern)
        except regex.error as error:
            raise ValueError(f"not a regular expression ({error})") from error
        return pattern

    def verify(self, task: Task, reply: str) -> Verdict:
        pattern = regex.compile(self.pattern)
        try:  # unlike `re`, this library can stop a pattern that backtracks without end
            if self.full:
                found = pattern.fullmatch(reply.strip(), timeout=self.timeout)
            else:
                found = [None, *pattern.finditer(reply, timeout=self.timeout)][-1]
        except TimeoutError:
            return Verdict(None, "timeout", detail=f"the pattern took more than {self.timeout:g} s")
        if not self._captures_the_answer:
            return Verdict(float(found is not None))
        if found is None or found["answer"] is None:
            return NO_ANSWER
        answer = found["answer"].strip()
        return Verdict(float(answer == task.answer), answer=answer)

    def gold_problem(self, task: Task) -> str | None:
        return NO_GOLD if self._captures_the_answer and not task.answer else None

    @property
    def _captures_the_answer(self) -> bool:
        return "answer" in regex.compile(self.pattern).groupindex
