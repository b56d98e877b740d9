"""`--recipe auto`: measure, choose, quantize, check, and choose again until the export is within its budget.

Every try is an ordinary quantization by an ordinary recipe, in a step of the workspace. So it shards and resumes
as those do, and its recipe gives the same export when it is run alone.
"""

import gc
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace

from clusterq_ptq.job import QuantizationJob
from clusterq_ptq.model_recipes import mixture
from clusterq_ptq.outcome import Outcome, make_export
from clusterq_ptq.recipe import Recipe, resolve_recipe
from clusterq_ptq.search.backward import NoGradients
from clusterq_ptq.search.choice import Attempt, Budget, Choice, Chooser, Costs, assumed_costs, best_attempt
from clusterq_ptq.search.sensitivity import measure_costs
from clusterq_ptq.search.space import space_of
from clusterq_ptq.search.summary import Summary, describe, summarize
from clusterq_ptq.sources.layer_calls import LayerCalls, NotSequential
from clusterq_ptq.sources.skeleton import Skeleton
from clusterq_ptq.sources.walk import put_outside
from clusterq_ptq.spec import limit
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.export_folder import RECIPE_FILE
from clusterq_ptq.spec.export_formats import LAYOUT_COMMENT
from clusterq_ptq.spec.gpus import Gpu
from clusterq_ptq.spec.options import Options
from clusterq_ptq.spec.recipes import AUTO, AUTO_METHOD
from clusterq_ptq.spec.schema import from_json
from clusterq_ptq.spec.schemes import COMPRESSED_TENSORS, SCHEMES
from clusterq_ptq.spec.search_space import SearchSpace, cache_to_measure, check_space
from clusterq_ptq.spec.sizes import parse_size
from clusterq_ptq.storage.files import flush_to_disk
from clusterq_ptq.storage.workspace import Save, Workspace

# A try keeps its saves at these shares of the depth, from which the next may go on.
_RESTART_DEPTHS = (0.5, 0.75)


@dataclass
class _State:
    """What a search has found out, as it is saved."""

    costs: Costs
    # The serving GPU stays the same, even if the job resumes on another type.
    gpu: Gpu | None = None
    attempts: list[Attempt] = field(default_factory=list)
    pending: Choice | None = None


def recipe_before_search(options: Options) -> Recipe:
    """Return a recipe with the options' method, cache and skipped layers, in a format without groups."""
    method = options.method or AUTO_METHOD
    return replace(resolve_recipe("w8a16", options.kv_cache, options.skip_layers, method), name=AUTO)


def run_search(job: QuantizationJob) -> tuple[Outcome, Summary]:
    """Leave the best export in the workspace, ready to publish or to set aside. This is a collective."""
    return _Search(job).run()


class _Search:
    def __init__(self, job: QuantizationJob) -> None:
        self._job = job
        options = job.options
        state = job.ranks.on_rank_zero(lambda: _saved_state(job.workspace))
        self._target = replace(job.target, gpu=state.gpu) if state else job.target
        self._cache = cache_to_measure(options, self._target)

        skeleton = job.new_skeleton()
        space = space_of(job, skeleton, self._target)
        job.ranks.on_rank_zero(lambda: check_space(space, options, self._target))
        self._depth = len(skeleton.layers)
        self._state = state or _State(self._measure(skeleton, space), self._target.gpu)
        del skeleton
        gc.collect()  # It holds the embeddings and the head in cycles.

        measured = self._state.costs.groups
        self._space = space.without(group.name for group in space.groups if group.name not in measured)
        self._budget = Budget(
            max_kl=limit.kl_limit(options),
            max_size=parse_size(options.max_size) if options.max_size else None,
            is_checked=not limit.why_options_forbid(options.eval, options.export_format),
            cache_is_given=options.kv_cache is not None,
        )
        self._chooser = Chooser(self._space, self._state.costs, self._budget)

    def run(self) -> tuple[Outcome, Summary]:
        job, state = self._job, self._state
        outcomes: dict[int, Outcome] = {}
        while choice := state.pending or job.ranks.on_rank_zero(self._choose):
            number = len(state.attempts)
            job.events.say(f"try {number + 1}: {describe(choice, self._state.costs)}")
            outcome = self._try(number, choice, outcomes.get(number - 1))
            restart_layers = job.ranks.on_rank_zero(lambda: self._restart_layers(len(state.attempts)))
            state.attempts.append(replace(_attempt(choice, outcome), restart_layers=restart_layers))
            state.pending = None
            job.ranks.on_rank_zero(self._save)
            if outcome.validation.rejection:
                job.events.say(f"try {number + 1} is not kept: {outcome.validation.rejection}")
            outcomes[number] = outcome

        best = best_attempt(state.attempts)
        # An earlier try's files have lain there for as long as the later ones took.
        is_earlier = best in outcomes and best < len(state.attempts) - 1
        if is_earlier and job.ranks.on_rank_zero(lambda: job.workspace.is_damaged(_step(best))):
            del outcomes[best]
        # After a stop the files are there, but what the report says of them has to be measured again.
        outcome = outcomes.get(best) or self._try(best, state.attempts[best].choice, None)
        job.workspace.enter_step(_step(best))
        job.ranks.on_rank_zero(lambda: self._write_recipe(outcome.job.recipe, state.attempts[best].choice))
        summary = summarize(self._space, state.costs, self._budget, self._chooser, state.attempts, best)
        if outcome.validation.rejection and summary.nearest:
            rejection = f"{outcome.validation.rejection} {summary.nearest}"
            outcome = replace(outcome, validation=replace(outcome.validation, rejection=rejection))
        return outcome, summary

    def _measure(self, skeleton: Skeleton, space: SearchSpace) -> Costs:
        job = self._job
        try:
            if skeleton.layers:  # If none were found, the whole model counts as outside them.
                put_outside(skeleton, job.ranks)
            calls = LayerCalls(skeleton, job.ranks)
            step = self._sensitivity_step
            save = job.ranks.on_rank_zero(lambda: job.workspace.open_step(step))
            job.workspace.enter_step(step)
            with job.events.phase("sensitivity", 2 * self._depth, done=save.layers_done):
                return measure_costs(job, skeleton, calls, space, self._cache, save)
        except (NotSequential, NoGradients) as obstacle:
            job.events.say(f"the layers cannot be measured one by one, so only whole tries are: {obstacle}")
            return assumed_costs(space)

    @property
    def _sensitivity_step(self) -> str:
        """Return the step of the measurements, which are of other formats for another GPU."""
        return f"sensitivity-{min(self._target.capabilities)}"

    def _choose(self) -> Choice | None:
        """Return the next choice, and save it before any of its layers is. Rank 0 does this."""
        state, workspace = self._state, self._job.workspace
        if state.attempts:
            # The choice goes by what was saved, and not by what is left of it, so that damage cannot change it.
            restarts = {number: state.attempts[number].restart_layers for number in self._kept_tries}
            state.pending = self._chooser.next(state.attempts, restarts)
        else:
            try:
                check_space(self._space, self._job.options, self._target)
                state.pending = self._chooser.first()
            except JobRefused:
                workspace.end_search()  # Another budget makes another job, which these saves would be in the way of.
                raise
        self._save()
        return state.pending

    @property
    def _kept_tries(self) -> list[int]:
        """Return the numbers of the best try and the last."""
        attempts = self._state.attempts
        return [best_attempt(attempts), len(attempts) - 1] if attempts else []

    def _restart_layers(self, number: int) -> list[int]:
        """Return the counts of a try's layers from which another can go on. That takes their activations."""
        counts = []
        for point in self._job.workspace.restart_points_of(_step(number)):
            if any(name.startswith("activations/") for name in point.files):
                counts.append(point.layers_done)
        return counts

    def _save(self) -> None:
        """Save the state, and only then drop the files of all but the best try and the last. Rank 0 does this."""
        workspace, attempts = self._job.workspace, self._state.attempts
        workspace.write_search(asdict(self._state))
        workspace.drop_step(self._sensitivity_step)
        for number in range(len(attempts)):
            if number not in self._kept_tries:
                workspace.drop_step(_step(number))

    def _try(self, number: int, choice: Choice, earlier: Outcome | None) -> Outcome:
        job = self._job
        save = job.ranks.on_rank_zero(lambda: self._open(number, choice))
        restart_layers: tuple[int, ...] = ()
        if self._budget.is_checked and self._budget.max_kl is not None:
            restart_layers = tuple(int(share * self._depth) for share in _RESTART_DEPTHS)
        job.workspace.enter_step(_step(number), restart_layers)
        return make_export(replace(job, recipe=self._recipe(choice), resumed=save), earlier)

    def _open(self, number: int, choice: Choice) -> Save:
        workspace = self._job.workspace
        save = workspace.open_step(_step(number))
        if save.layers_done or choice.kept_try is None:
            return save
        return workspace.start_from(_step(choice.kept_try), choice.kept_layers)

    def _recipe(self, choice: Choice) -> Recipe:
        schemes = {}
        for group in self._space.groups:
            for matrix in group.matrices:
                schemes[matrix.layer] = SCHEMES[choice.formats[group.name]]
        options = self._job.options
        cache = self._cache if choice.quantizes_cache else options.kv_cache
        return mixture(AUTO, schemes, options.method or AUTO_METHOD, cache)

    def _write_recipe(self, recipe: Recipe, choice: Choice) -> None:
        options = self._job.options
        description = f"Chosen by --recipe auto for {self._target}: {describe(choice, self._state.costs)}."
        first_line = LAYOUT_COMMENT if options.export_format == COMPRESSED_TENSORS else ""
        path = self._job.workspace.checkpoint / RECIPE_FILE
        path.write_text(recipe.to_yaml(description, first_line))
        flush_to_disk(path)


def _saved_state(workspace: Workspace) -> _State | None:
    """Return None if there is none or it is damaged. The tries then go too, since nothing tells what they hold."""
    with suppress(FileNotFoundError, ValueError, TypeError):
        return from_json(_State, workspace.read_search())
    for folder in workspace.job_folder.glob("try-*"):
        workspace.drop_step(folder.name)
    return None


def _step(number: int) -> str:
    return f"try-{number + 1}"


def _attempt(choice: Choice, outcome: Outcome) -> Attempt:
    validation = outcome.validation
    is_within = not validation.rejection
    served = validation.quality.served if validation.quality else None
    limits = limit.limits_of(outcome.job.options)
    if not served or not served.is_finite:
        return Attempt(choice, outcome.size, is_within)
    # Perplexity grows with the KL, so a rise above its limit is mended in the same way.
    shares = []
    if limits.kl:
        shares.append(served.kl.value / limits.kl)
    if limits.kl and limits.rise_percent:
        shares.append(served.rise_percent / limits.rise_percent)
    return Attempt(choice, outcome.size, is_within, served.kl.value, max(shares, default=None))
