"""Putting a verdict into words, with the lines that bear it out."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from clusterq.explain.cause import Verdict
from clusterq.explain.classifier import is_warning
from clusterq.explain.deciding_line import Candidate, deciding_line, error_just_above, nccl_reason
from clusterq.explain.diagnosis import UNKNOWN, Diagnosis, Evidence
from clusterq.explain.gpu_memory import with_memory_figures
from clusterq.explain.line_weight import Weight
from clusterq.explain.locate_rank import locate, locate_ray_worker
from clusterq.explain.log import Line, Log
from clusterq.explain.messages import (
    Message,
    exception_message,
    excerpt,
    message_of_candidate,
    whole_message,
    with_error_above,
)
from clusterq.explain.rule_set import Role, rule_set
from clusterq.explain.scan import Hit
from clusterq.explain.tracebacks import EXCEPTION_LINE, traceback_above
from clusterq.explain.wording import FAILURE, NCCL_ERROR, is_vague, matches

_FIELD = re.compile(r"\{(\w+)\}")
_MAX_QUOTED = 400
_ROLES_THAT_NAME_A_FAILURE = (Role.EXCEPTION, Role.CAUSE, Role.SYMPTOM, Role.STOP)
_FIX_WITHOUT_RULE = (
    "No rule knows this line, but it is the log's own account. Start from it, and from the lines around it."
)


@dataclass(frozen=True)
class Describer:
    """A describer words a verdict by its rule, or else by the log's own deciding line."""

    logs: list[Log]
    hits: list[Hit]
    hosts: dict[int, str]
    nodes: list[str]

    def describe(self, verdict: Verdict) -> Diagnosis:
        hit = verdict.hit
        if not hit:
            return self._without_rule(verdict.effect)
        found = self._by_rule(verdict, hit)
        if better := self._better_than_guess(verdict, hit):
            note = f"The log also holds this, which may be related: {excerpt(hit.line.body.strip(), 200)}"
            return replace(self._by_line(better, verdict.effect), notes=(note,))
        return found

    def _by_rule(self, verdict: Verdict, hit: Hit) -> Diagnosis:
        rule, log = hit.rule, hit.log
        is_exception = rule.role is Role.EXCEPTION or EXCEPTION_LINE.match(hit.line.body)
        message = exception_message(log, hit.line) if is_exception else whole_message(log, hit.line)
        if rule.role is not Role.STOP and rule.kind != "reported-error":
            message = with_error_above(log, hit.line, message, is_exact=rule.role is Role.CAUSE)
        # Only where the message is the answer can another of its lines be the deciding one.
        deciding = message.lines[0] if rule.kind == "python-exception" else hit.line
        lines = [deciding]
        if is_exception:
            lines += _with_frame(log, deciding) + _with_frame(log, hit.line)
        evidence = [(log, line) for line in lines + message.lines]
        related = [
            verdict.wrapper,
            *self._same_kind_in_other_words(hit),
            verdict.final_exception,
            verdict.effect,
        ]
        evidence += [(other.log, other.line) for other in related if other]

        fields = {"message": message.text}
        for name, text in hit.groups.items():
            fields[name] = excerpt(text)
        summary = _FIELD.sub(lambda field: fields.get(field[1], "?"), rule.summary)
        in_worker = locate_ray_worker([line.body for _, line in evidence], self.hits, self.hosts)
        rank, host = in_worker or locate(hit, self.hits, self.hosts, self.nodes)
        found = Diagnosis(
            rule.kind,
            summary,
            rule.fix,
            host and excerpt(host),
            rank,
            _evidence(evidence),
            certain=verdict.certain and rule.certain,
            notes=tuple(self._notes(hit, verdict)),
            remedy_name=rule.remedy,
        )
        if rule.kind == "cuda-oom":
            found = with_memory_figures(found, hit.line.body)
        return replace(found, summary=found.summary + _quotation(verdict, hit, message))

    def _better_than_guess(self, verdict: Verdict, hit: Hit) -> Candidate | None:
        """Return the error that came after a warning, or a line which healthy jobs print too."""
        is_guess = hit.rule.role is Role.HINT and UNKNOWN in hit.rule.explains
        if not is_guess and not is_warning(hit):
            return None
        if verdict.effect and verdict.effect.rule.role in _ROLES_THAT_NAME_A_FAILURE:
            return None
        signs = (other for other in self.hits if other.rule.role in (Role.TEARDOWN, Role.AFTERMATH))
        found = self._best_candidate(next((sign for sign in signs if not hit.follows(sign)), None))
        if not found or found.weight < Weight.FAILURE or is_vague(found.line):
            return None
        # These are the very errors that the line accounts for.
        if any(matches(errors, found.line) for errors in (NCCL_ERROR, hit.rule.explains_errors) if errors):
            return None
        is_earlier = found.log is hit.log and found.line.offset < hit.line.offset
        if found.weight is Weight.FAILURE and (is_earlier or hit.rule.carries_on):
            return None
        for other in self.hits:
            # The guess stands if its own kind has the last word.
            is_later = other.log is found.log and other.line.offset >= found.line.offset
            if is_later and other.rule.kind == hit.rule.kind:
                return None
        # A script that says "could not" straight after a command has failed is telling of that command.
        is_next = found.log is hit.log and hit.line in hit.log.before(found.line, 1024)[-1:]
        if hit.rule.carries_on and is_next and matches(FAILURE, found.line):
            return replace(found, line=hit.line, later_error=found.line)
        return found

    def _best_candidate(self, sign: Hit | None) -> Candidate | None:
        """Return the line that best tells what went wrong, starting from the first sign of failure."""
        if sign and (reason := nccl_reason(self.logs, sign.log, sign.line)):
            return reason
        if sign and sign.rule.quotes_line:
            above = error_just_above(sign.log, sign.line)
            if above and not is_vague(above.line):
                return replace(above, weight=Weight.ERROR, later_error=sign.line)
            if not is_vague(sign.line):
                return Candidate(sign.log, sign.line, Weight.ERROR)
        candidates = [deciding_line(sign.log, sign.line)] if sign else []
        # A rank's last words may come after the launcher's, or be in the other file.
        for log in self.logs:
            found = deciding_line(log, None)
            if found and (not sign or found.weight >= Weight.FAILURE):
                candidates.append(found)
        return max(filter(None, candidates), key=_preference, default=None)

    def _without_rule(self, sign: Hit | None) -> Diagnosis:
        """Return the diagnosis of a job that failed, where no rule names the cause."""
        found = self._best_candidate(sign)
        general_rule = rule_set().first_of(UNKNOWN)
        rule = general_rule
        if sign and sign.rule.summary and sign.rule.role is not Role.SYMPTOM:
            rule = sign.rule
        # A sign with a summary of its own says more than a line that is no error.
        needed = Weight.COMPLAINT if rule.summary == general_rule.summary else Weight.ERROR
        if found and found.weight >= needed:
            return self._by_line(found, sign)
        summary = rule.summary
        if sign:
            summary += f" The first sign of it: {whole_message(sign.log, sign.line).text}"
            above = [line for line in sign.log.before(sign.line, 4096) if line.raw.strip()][-3:]
            lines = [(sign.log, line) for line in [sign.line, *above]]
        else:
            lines = []
            for log in self.logs:
                lines += [(log, line) for line in log.tail(4)]
        if found and needed is Weight.COMPLAINT:
            summary = f"The job failed, and the last that it printed was: {excerpt(found.line.body.strip())}"
            lines.insert(0, (found.log, found.line))
        # A launcher still knows who exited first.
        rank, host = None, None
        if sign and sign.rule.role is Role.TEARDOWN:
            rank, host = locate(sign, self.hits, self.hosts, self.nodes)
        return Diagnosis(
            UNKNOWN, summary, rule.fix, host and excerpt(host), rank, _evidence(lines), certain=False
        )

    def _by_line(self, found: Candidate, sign: Hit | None) -> Diagnosis:
        """Return the diagnosis that quotes a line which no rule knows."""
        message = message_of_candidate(found)
        hit = Hit(found.log, found.line, rule_set().first_of(UNKNOWN), "$")
        rank, host = locate(hit, self.hits, self.hosts, self.nodes)
        lines = [(found.log, line) for line in message.lines]
        lines += [(sign.log, sign.line)] if sign else []
        return Diagnosis(
            UNKNOWN,
            message.text,
            _FIX_WITHOUT_RULE,
            host and excerpt(host),
            rank,
            _evidence(lines),
            certain=False,
        )

    def _same_kind_in_other_words(self, hit: Hit) -> list[Hit]:
        """Return two more lines of the same kind."""
        by_pattern: dict[str, Hit] = {}
        for other in self.hits:
            if other.rule.kind == hit.rule.kind and other.rule.role is not Role.EXCEPTION:
                by_pattern.setdefault(other.pattern, other)
        by_pattern.pop(hit.pattern, None)
        return list(by_pattern.values())[:2]

    def _notes(self, hit: Hit, verdict: Verdict) -> Iterator[str]:
        ranks = {other.line.rank for other in self.hits if other.shape == hit.shape} - {None}
        if len(ranks) > 1 and not hit.rule.witness:
            yield f"At least {len(ranks)} ranks printed this error."
        if verdict.effect and verdict.effect.rule.kind == "time-limit" and hit.rule.kind != "time-limit":
            yield "The job then hung until its time limit, so more time would not help."


def _with_frame(log: Log, exception: Line) -> list[Line]:
    """Return an exception's line, and the frame that the user should look at."""
    traceback = traceback_above(log, exception)
    if traceback and traceback.frame:
        return [exception, traceback.frame]
    return [exception]


def _preference(found: Candidate) -> tuple[bool, Weight]:
    """Rank a failure that no work follows above any other line."""
    is_last = found.weight >= Weight.FAILURE and not found.log.works_on_after(found.line, 1)
    return is_last, found.weight


def _quotation(verdict: Verdict, hit: Hit, message: Message) -> str:
    """Return what the log said, for a summary that does not hold it yet: a rule's words may be too broad."""
    rule, words = hit.rule, ""
    # Slurm's word on why it stopped a job needs no quoting.
    is_plain = rule.role is Role.STOP and rule.certain
    if not rule.quotes_line and not is_plain:
        words += f" The log says: {excerpt(message.text, _MAX_QUOTED)}"
    if verdict.final_exception and verdict.final_exception.line not in message.lines:
        ending = whole_message(verdict.final_exception.log, verdict.final_exception.line)
        words += f" (the job ended with {excerpt(ending.text, _MAX_QUOTED)})"
    return words


def _evidence(lines: Iterable[tuple[Log, Line]]) -> tuple[Evidence, ...]:
    found = []
    for log, line in lines:
        offset = log.start + line.offset if log.path else None
        found.append(Evidence(excerpt(line.text), log.path, offset))
    return tuple(dict.fromkeys(found))
