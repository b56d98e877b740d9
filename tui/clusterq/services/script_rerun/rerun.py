"""A script's next submit: the earlier call with the user's changes, checked and sent as the first one was."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from clusterq.base.errors import BadInput
from clusterq.base.findings import Finding
from clusterq.base.units import slurm_duration
from clusterq.plan.arguments import ArgumentChanges, change_arguments
from clusterq.plan.merge import nest
from clusterq.plan.profile import load_profile
from clusterq.plan.secrets import HIDDEN, redact
from clusterq.plan.storage import Values
from clusterq.plan.values import as_references
from clusterq.runs.all_or_none import with_handover
from clusterq.runs.amended_plan import amended
from clusterq.runs.chain_links import read_links
from clusterq.runs.code.snapshot import Snapshot
from clusterq.runs.lookup import require_known_state
from clusterq.runs.record import Run
from clusterq.runs.script_call import ScriptCall
from clusterq.runs.tracking import TrackedJob
from clusterq.sbatch import overrides
from clusterq.sbatch.gpu_total import with_shape
from clusterq.sbatch.inputs import most_arguments, variables_read
from clusterq.sbatch.options import SBATCH, SlurmOption, Token
from clusterq.sbatch.request import Request
from clusterq.sbatch.script import Script
from clusterq.sbatch.secrets import without_real_secrets
from clusterq.sbatch.source import Source, parse_source, read_source
from clusterq.services.chains.handover import hand_over
from clusterq.services.job_replace import Replacement, second_copy
from clusterq.services.jobs import find_and_record
from clusterq.services.kept_changes import catch_up, kept_changes
from clusterq.services.script_rerun.earlier_call import RULE, Arguments, EarlierCall, earlier_call
from clusterq.services.script_rerun.lost_quotes import check_quotes, with_quotes_of
from clusterq.services.scripts import CheckedScript, check_for_submit, submit_checked
from clusterq.slurm.arrays import task_numbers, tasks_of, with_throttle_of
from clusterq.slurm.reader import read_cluster
from clusterq_ptq.spec import run_files

# They concern only what sbatch itself printed, and when it returned.
_OF_THE_CALL = ("parsable", "quiet", "verbose", "wait", "test-only")
# One option of a set replaces all the others.
_RIVALS = ({"mem", "mem-per-cpu", "mem-per-gpu"}, {"requeue", "no-requeue"})
_TAKEN_FROM_ENVIRONMENT = re.compile(rb"^\s*(?:export\s+)?(\w+)=\$\1$", re.MULTILINE)


@dataclass(frozen=True)
class ScriptRerun:
    # The old job with all its tasks, and the id that names those to run again.
    parts: list[TrackedJob]
    job_id: str
    call: ScriptCall
    source: Source
    # The kept copy is submitted, and not the user's file.
    is_copy: bool
    arguments: Arguments = "exact"
    notes: list[Finding] = field(default_factory=list)
    snapshot: Snapshot | None = None
    after: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, reference: str, job_id: str, *, same_code: bool = False) -> "ScriptRerun":
        """Return the job as it was submitted and since amended, with today's script unless that is gone."""
        parts = find_and_record(reference)
        earlier = earlier_call(parts)
        source, is_copy, notes = _script_to_submit(earlier, same_code)
        options = [option for option in _parse(earlier.call.options) if option.name not in _OF_THE_CALL]
        call = replace(earlier.call, options=_words(options))
        rerun = cls(parts, job_id, call, source, is_copy, earlier.arguments, [*earlier.notes, *notes])
        if run := parts[0].run:
            catch_up(run)
            rerun.notes.extend(kept_changes(run, job_id))
            rerun = replace(rerun, after=[awaited.name for awaited in read_links(run.folder).after])
            rerun = rerun.with_flags(nest(amended(run, job_id).changes))
        if same_code:
            rerun = rerun._with_frozen_code()
        rerun = rerun._yielding_to_edits(earlier.text)
        tasks = with_throttle_of(rerun.request.value("array") or "", tasks_of(job_id))
        return rerun.with_flags(nest({"resources.array": tasks})) if tasks else rerun

    @property
    def request(self) -> Request:
        return Script(self.source, _parse(self.call.options)).request

    @property
    def name(self) -> str:
        return self.request.value("job-name") or Path(self.call.script).name

    @property
    def command_line(self) -> str:
        return redact(shlex.join(["sbatch", *self.call.options, self._file_name, *self.call.arguments]))

    @property
    def _path(self) -> Path:
        return Path(self.call.script)

    @property
    def _file_name(self) -> str:
        return self._path.name or run_files.SCRIPT

    def _with_frozen_code(self) -> "ScriptRerun":
        with suppress(BadInput):
            if run := self.parts[0].run:
                return replace(self, snapshot=Snapshot.of_run(run.folder, self.job_id))
        message = (
            f"Job {self.job_id} has no frozen code. The script is as it was, but what it runs is today's."
        )
        return replace(self, notes=[*self.notes, Finding(RULE, "warning", message)])

    def _yielding_to_edits(self, submitted: bytes | None) -> "ScriptRerun":
        """Drop each earlier option whose directive has been edited since, or the edit would do nothing."""
        if submitted is None:
            return self
        before, now = Script(parse_source(submitted)).request, Script(self.source).request
        kept, notes = [], []
        for option in _parse(self.call.options):
            if option.name in now and now.value(option.name) != before.value(option.name):
                message = (
                    f"The script now says {now.options[option.name].word}, so {option.word} is left out."
                )
                notes.append(Finding(RULE, "note", message))
            else:
                kept.append(option.word)
        return replace(self, call=replace(self.call, options=kept), notes=self.notes + notes)

    def with_flags(self, flags: Values) -> "ScriptRerun":
        """Return it with clusterq's flags over the earlier options. `command` is all of the script's arguments."""
        call, launch = self.call, flags.get("launch", {})
        if "command" in flags:
            call = replace(call, arguments=list(flags["command"]))
        call = replace(call, agent=launch.get("agent", call.agent), freeze=launch.get("freeze", call.freeze))
        return replace(
            self,
            call=replace(call, options=_words(self._options_under(flags))),
            arguments="exact" if "command" in flags else self.arguments,
            after=as_references(flags.get("after", self.after)),
        )

    def _options_under(self, flags: Values) -> list[SlurmOption]:
        """Return the earlier options that these flags leave standing, and then those that they stand for."""
        launch = {
            key: value for key, value in flags.get("launch", {}).items() if key not in ("agent", "freeze")
        }
        if launch.get("workdir"):
            launch["workdir"] = str(Path(launch["workdir"]).absolute())
        of_sbatch = {key: value for key, value in flags.items() if key not in ("command", "after")}
        of_sbatch["launch"] = launch
        if flags.get("resources", {}).get("gpus"):
            of_sbatch = with_shape(of_sbatch, self.request, read_cluster)
        new = overrides.from_flags(overrides.in_scripts_words(of_sbatch, self.request))
        replaced = {option.name for option in new}
        for rivals in _RIVALS:
            if replaced & rivals:
                replaced |= rivals
        kept = [option for option in _parse(self.call.options) if option.name not in replaced]
        # An empty value clears an option, and need only be said where a directive sets it.
        written = Script(self.source).request
        return kept + [option for option in new if option.value != "" or option.name in written]

    def with_typed_options(self, words: list[str]) -> "ScriptRerun":
        """Return it with these options, as they would be typed after sbatch, in place of its own."""
        parsed = SBATCH.parse([Token(word, 0) for word in words])
        if parsed.mistakes:
            raise BadInput(parsed.mistakes[0].message, parsed.mistakes[0].fix)
        if parsed.end < len(words):
            raise BadInput(
                f"{redact(words[parsed.end])} is no option of sbatch.", "Put it among the arguments."
            )
        options = []
        for option in parsed.options:
            is_time = option.name == "time" and option.value
            options.append(replace(option, value=slurm_duration(option.value or "")) if is_time else option)
        return replace(self, call=replace(self.call, options=_words(options)))

    def with_argument_changes(self, changes: ArgumentChanges) -> "ScriptRerun":
        if not changes:
            return self
        rerun, typed = self, list(changes.typed)
        restates_them = self.arguments == "unquoted" and " ".join(typed) == " ".join(self.call.arguments)
        if typed and (self.arguments == "lost" or restates_them):
            rerun, changes = self.with_flags({"command": typed}), replace(changes, typed=())
        old = rerun.call.arguments
        if rerun.arguments == "unquoted":
            old = with_quotes_of(typed, old)
        words, notes = change_arguments(["script.sh", *old], changes)
        if not old and not most_arguments(self.source.raw):
            message = f"{self._file_name} seems to read no arguments, so this would change nothing."
            notes.append(Finding(RULE, "warning", message, 'Edit the script, or hand them on with "$@".'))
        return replace(rerun, call=replace(rerun.call, arguments=words[1:]), notes=self.notes + notes)

    def replacement(self) -> Replacement:
        require_known_state(self.parts)
        return Replacement(self.parts, task_numbers(tasks_of(self.job_id)))

    def taking_its_place(self) -> "ScriptRerun":
        """Return it with what the old job still waits for, in place of what that was first told to."""
        return self.with_flags(self.replacement().inherited_values(self.request.value("dependency") or ""))

    def second_copy(self) -> str:
        return second_copy(self.parts, self.request.value("array") or "")

    def check(self) -> CheckedScript:
        flags = nest({"resources.directives": self.call.options, "after": self.after})
        with self._in_its_folder():
            checked = check_for_submit(self._path, flags, self.source, self.parts[0].run)
        findings = [*self._check_what_was_not_kept(), *checked.findings]
        return replace(checked, findings=findings, is_copy=self.is_copy)

    def _check_what_was_not_kept(self) -> Iterator[Finding]:
        if self.arguments == "lost":
            message = f"{self._file_name} reads arguments, and nothing has kept those of job {self.job_id}."
            yield Finding(RULE, "error", message, "Give them all after --. If it had none, add --force.")
        if self.arguments == "unquoted":
            yield from check_quotes(self.call, self.source.raw)
        yield from self._check_variables()
        if any(HIDDEN in word for word in [*self.call.options, *self.call.arguments]):
            message = "The job had a credential on its command line, and clusterq stores none."
            yield Finding(RULE, "error", message, "Give that argument or option again.")
        if not self.is_copy:
            return
        stored = without_real_secrets(self.source.raw)
        names = [name.decode() for name in _TAKEN_FROM_ENVIRONMENT.findall(stored)]
        if unset := [name for name in names if name not in os.environ]:
            message = f"The copy of the script takes {unset[0]} from your environment, where it is not set."
            yield Finding(RULE, "error", message, f"Export {unset[0]} first. clusterq stores no credential.")
        if HIDDEN.encode() in stored:
            message = "The script held a credential, which its copy lacks."
            yield Finding(RULE, "error", message, "Restore the script, and submit that.")

    def _check_variables(self) -> Iterator[Finding]:
        """The new job gets today's environment, which lacks the LR of `LR=1e-4 sbatch train.sh`."""
        exported = re.findall(r"(\w+)=", self.request.value("export") or "")
        unset = [name for name in variables_read(self.source.raw) if name not in (*os.environ, *exported)]
        had = self.call.variables
        names = [name for name in unset if had is None or name in had]
        if not names:
            return
        message = f"{self._file_name} reads {', '.join(names)}, which your environment lacks."
        example = f"as in `{names[0]}=VALUE clusterq resubmit {self.job_id}`"
        if had is None:
            yield Finding(RULE, "warning", message, f"If the job had any of them, set it again, {example}.")
        else:
            yield Finding(RULE, "error", message, f"Job {self.job_id} had it. Set it again, {example}.")

    def submit(
        self, checked: CheckedScript, site: str | None = None, *, force: bool, replaces: bool
    ) -> tuple[Run, list[Finding]]:
        """Return the new run, and what became of the other jobs."""
        old, profile = self.parts[0].run, load_profile(site)
        if old and not site:
            profile = replace(profile, runs_dir=old.folder.parent)

        def start(for_this_submit: Sequence[str] = ()) -> Run:
            with self._in_its_folder():
                return submit_checked(
                    checked,
                    profile,
                    self.call.arguments,
                    force=force,
                    agent=self.call.agent,
                    freeze=self.call.freeze,
                    snapshot=self.snapshot,
                    sbatch_options=for_this_submit,
                )

        if replaces:
            request = checked.script.request
            dependency, array = request.value("dependency") or "", request.value("array") or ""
            return self.replacement().submit_with(start, dependency, array)
        if not old:
            return start(), []
        with with_handover():
            run = start()
            return run, hand_over(old, run)

    @contextmanager
    def _in_its_folder(self) -> Iterator[None]:
        """Relative paths, and the job's SLURM_SUBMIT_DIR, start where sbatch is called."""
        folder = self.call.folder
        if not os.path.isdir(folder):
            if not (moved := self.request.value("chdir")) or not os.path.isdir(moved):
                raise BadInput(
                    f"Job {self.job_id} was submitted from {folder}, which is gone.",
                    "Name another with --chdir.",
                )
            folder = moved
        with chdir(folder):
            yield


def whole_job(tracked: TrackedJob) -> str:
    """Return the reference that finds the job with all its tasks."""
    return str(tracked.run.folder) if tracked.run else tracked.job.parent_id


def _script_to_submit(earlier: EarlierCall, same_script: bool) -> tuple[Source, bool, list[Finding]]:
    """Return the script, whether it is the kept copy, and a note if it differs from the user's file."""
    path, text = Path(earlier.call.script), earlier.text
    if not os.path.isfile(path):
        if text is None:
            raise BadInput(f"The script {path} is gone, and so is its copy.", "Restore it.")
        message = f"{path} is gone, so the copy of it that was kept is submitted."
        return parse_source(text), True, [Finding(RULE, "note", message)] if earlier.call.script else []
    source = read_source(path)
    if text is None and same_script:
        raise BadInput(
            f"Nothing has kept {path} as it was submitted.", "Leave out --same-code to run today's."
        )
    if text is None or without_real_secrets(source.raw).rstrip() == without_real_secrets(text).rstrip():
        return source, False, []
    if same_script:
        return parse_source(text), True, []
    message = f"{path} has been edited since, and runs as it is today."
    return source, False, [Finding(RULE, "note", message, "With --same-code, it runs as it was.")]


def _parse(words: list[str]) -> list[SlurmOption]:
    return overrides.from_flags(nest({"resources.directives": words}))


def _words(options: list[SlurmOption]) -> list[str]:
    """Return each of sbatch's options once, since the last one wins. A plugin's may add up."""
    last = {option.name: option for option in options}
    return [option.word for option in options if not option.known or last[option.name] is option]
