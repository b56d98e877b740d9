"""What earlier jobs write, as their plans tell it, and whether they have really written it."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from clusterq.base.errors import ClusterqError
from clusterq.base.files import read_user_text
from clusterq.base.findings import Finding
from clusterq.plan.links import Links
from clusterq.plan.merge import merge
from clusterq.plan.outputs import absolute, is_within, moved, output_of, paths_named, workdir_of
from clusterq.plan.storage import Values, read_values
from clusterq.runs.chain_links import attempts_at, read_links
from clusterq.runs.record import Run
from clusterq.runs.tracking import from_files
from clusterq_ptq.spec import run_files
from clusterq_ptq.spec.paths import model_is_path

RULE = "earlier-output"

_MOST_FILES = 100_000
_MOST_MAKERS = 200
# Such as --model, --base_model, --model_name_or_path, or Hydra's model.pretrained_model_name_or_path.
_MODEL_OPTION = re.compile(
    r"""[-+]* ((base|pretrained|hf)[-_.])? model
    ([-_.] (name | id | path | dir | (pretrained_model_|model_)?name[-_]or[-_]path))?""",
    re.VERBOSE,
)
_OUTPUT_OPTION = re.compile(
    r"out(put)?s?(dir)?(?![a-z])|save|ckpt|checkpoint|export|dest|^-o$", re.IGNORECASE
)


class Maker(NamedTuple):
    """An earlier job, or a stage that is about to be submitted."""

    origin: str
    label: str
    values: Values
    links: Links
    is_done: bool
    run: Run | None = None

    @property
    def output(self) -> str:
        return output_of(self.values)

    def mentions(self, path: str) -> bool:
        """Tell whether its command names that path, or a folder above or below it."""
        return any(is_within(path, named) or is_within(named, path) for named in paths_named(self.values))

    @property
    def base_model(self) -> str:
        """Return the model that its command starts from, if an option plainly names one."""
        workdir = workdir_of(self.values)
        for option, model in self._options():
            if _MODEL_OPTION.fullmatch(option):
                return absolute(model, workdir) if model_is_path(model, Path(workdir)) else model
        return ""

    @property
    def places_written(self) -> set[str]:
        """Return its stated output or, without one, what options such as --output_dir name."""
        return {self.output} if self.output else self._named_as_outputs()

    def plainly_writes(self, path: str) -> bool:
        """Tell whether an option such as --output_dir names that path, or a folder above it."""
        return any(is_within(path, folder) for folder in self._named_as_outputs())

    def _named_as_outputs(self) -> set[str]:
        workdir = workdir_of(self.values)
        named = {
            absolute(value, workdir) for option, value in self._options() if _OUTPUT_OPTION.search(option)
        }
        return {path for path in named if not is_within(workdir, path)}

    def _options(self) -> list[tuple[str, str]]:
        """Return each option of its command with the value, whether a space or `=` parts them."""
        words = " ".join(map(str, self.values.get("command") or [self.values.get("body", "")])).split()
        pairs = [pair for pair in pairwise(words) if pair[0].startswith("-")]
        pairs += [word.partition("=")[::2] for word in words]
        return [
            (option, value.strip("'\"")) for option, value in pairs if value and not value.startswith("-")
        ]


def maker_at(origin: str) -> Maker | None:
    """Return the latest attempt, going by its files alone."""
    attempts = attempts_at(Path(origin)) if origin else []
    return maker_of(attempts[-1], origin) if attempts else None


def maker_of(run: Run, origin: str) -> Maker:
    values: Values = {"launch": {"workdir": run.workdir}}
    with suppress(ClusterqError):
        if run.plan_path.exists():
            values = read_values(run.plan_path)
        else:
            values["body"] = read_user_text(run.folder / run_files.SCRIPT, "script")
        if run.group:
            values = of_whole_sweep(values, read_values(Path(origin, run_files.PLAN)))
    is_done = all(part.job.state == "COMPLETED" for part in from_files(run))
    label = f"sweep {run.group}" if run.group else f"job {run.job_id} ({run.name})"
    return Maker(origin, label, values, read_links(run.folder), is_done, run)


def of_whole_sweep(one_run: Values, sweep: Values) -> Values:
    """Return a run's plan with the sweep's output in the place of its own. That is the folder of all the runs'."""
    given = str(sweep.get("output_path", ""))
    shared = absolute(given, workdir_of(one_run)) if given and "{" not in given else ""
    return merge(one_run, {"output_path": shared, "quantize": ""})


def with_ancestors(direct: Iterable[Maker], planned: Mapping[str, Maker]) -> list[Maker]:
    """Return the makers, and after them the jobs that those wait for, nearest first."""
    makers = list(direct)
    seen = {maker.origin for maker in makers}
    for maker in islice(makers, _MOST_MAKERS):
        for origin in (awaited.origin for awaited in maker.links.after):
            if origin in seen:
                continue
            seen.add(origin)
            if earlier := planned.get(origin) or maker_at(origin):
                makers.append(earlier._replace(is_done=earlier.is_done or maker.is_done))
    return makers


def follow_outputs(values: Values, links: Links) -> tuple[Values, dict[str, str], list[str]]:
    """Return the plan, its inputs and its awaited paths, each with every earlier job's output where it is today."""
    inputs, awaited = {}, list(links.awaited)
    # By way of stand-ins, since one job's new output may be another's old one.
    moves = []
    for number, (path, origin) in enumerate(links.inputs.items()):
        maker = maker_at(origin)
        now = maker.output if maker and maker.output else path
        inputs[now] = origin
        if now != path:
            moves.append((path, f"/clusterq-moved-{number}", now))
    for old, between, _ in moves:
        values = moved(values, old, between)
    for old, between, new in moves:
        values = moved(values, between, new)
        awaited = [new + path.removeprefix(old) if is_within(path, old) else path for path in awaited]
    return values, inputs, awaited


def check_written(maker: Maker, path: str) -> Iterator[Finding]:
    """Yield an error unless the maker's latest attempt has written at or below this path."""
    # A quantization publishes its export whole, and only then succeeds.
    if not maker.run or maker.run.workload == "quantize":
        return
    what = f"{maker.run.group} --all" if maker.run.group else maker.run.job_id
    again = f"`clusterq resubmit {what}`"
    # The first is by the login node's clock, and the second by the file server's.
    since = maker.run.created
    with suppress(OSError):
        since = min(since, (maker.run.folder / run_files.RUN).stat().st_mtime)
    has_files = False
    for count, changed in enumerate(_change_times(Path(path))):
        has_files = True
        if changed >= since or count > _MOST_FILES:
            return
    if has_files:
        message = f"{path} is older than {maker.label}, which was to write it."
        fix = f"Make that job write there, and run {again}. To use what is there, resubmit this one with --force."
    else:
        message = f"There is nothing at {path}, which {maker.label} was to write."
        fix = f"Make that job write there, run {again}, and then resubmit this one."
    yield Finding(RULE, "error", message, fix)


def _change_times(path: Path) -> Iterator[float]:
    """Yield when each file or link at or below the path was last written or moved."""
    if os.path.lexists(path) and (path.is_symlink() or not path.is_dir()):
        yield path.lstat().st_ctime
    for folder, folders, files in os.walk(path):
        with suppress(OSError):
            links = [name for name in folders if Path(folder, name).is_symlink()]
            for name in files + links:
                yield Path(folder, name).lstat().st_ctime
            # A folder that was built elsewhere and then renamed keeps its files' times.
            status = Path(folder).stat()
            if files and status.st_ctime > status.st_mtime:
                yield status.st_ctime
