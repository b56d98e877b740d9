"""Draws the samples and cuts them into batches. Nothing here depends on the number of ranks."""

import json
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

from clusterq_ptq.data.held_out import (
    FEWEST_HELD_OUT,
    MOST_HELD_OUT,
    MOST_OF_EVAL_DATASET,
    HeldOut,
    spare_samples,
    take,
)
from clusterq_ptq.data.sources import read_rows
from clusterq_ptq.data.tokens import SampleMaker, Tokens
from clusterq_ptq.spec.data.chats import Chat
from clusterq_ptq.spec.data.choice import (
    FOLLOW_THE_MODEL,
    evaluation_fields,
    is_tuned_for_chat,
    reading_for_evaluation,
    resolve_dataset,
)
from clusterq_ptq.spec.data.draw import Draw, check_enough, draw
from clusterq_ptq.spec.data.named import AUTO, BUILTIN, NEED_NO_DOWNLOAD, is_named
from clusterq_ptq.spec.data.rows import RowCounts
from clusterq_ptq.spec.errors import JobRefused, one_line
from clusterq_ptq.spec.hub_faults import patiently
from clusterq_ptq.spec.options import Options

# Rows that differ can give equal samples, so there are this many for each sample, where the data has them.
_ROWS_A_SAMPLE = 4


@dataclass(frozen=True)
class DrawnRows:
    dataset: str
    rows: Draw
    counts: RowCounts

    @property
    def is_chat(self) -> bool:
        return 2 * sum(isinstance(row, Chat) for row in self.rows.last) > len(self.rows.last)


@dataclass(frozen=True)
class Drawn:
    """What could be drawn without the model. Data that depends on it is None."""

    calibration: DrawnRows | None
    evaluation: DrawnRows | None


@dataclass(frozen=True)
class Samples:
    batches: list[list[Tokens]]  # the samples of a batch are equally long, so there is no padding
    held_out: list[Tokens]
    held_out_from: str
    warnings: tuple[str, ...] = ()  # about rows that were left out or shortened
    drawn_from: str = ""
    held_out_is_chat: bool = False


def draw_rows(options: Options) -> Drawn:
    """Read the data that the user named, so that a fault in it shows before the model is fetched."""
    calibration = evaluation = None
    if options.dataset not in FOLLOW_THE_MODEL:
        calibration = _draw(options)
    if options.eval_dataset and options.eval_dataset not in FOLLOW_THE_MODEL:
        evaluation = _draw_for_evaluation(options)
    return Drawn(calibration, evaluation)


def _draw(options: Options, *, is_chat_model: bool = False, for_evaluation: bool = False) -> DrawnRows:
    resolved = replace(options, dataset=resolve_dataset(options.dataset, is_chat_model))
    name = resolved.dataset if options.dataset == AUTO else options.dataset

    def from_the_start() -> DrawnRows:
        counts = RowCounts()
        rows = read_rows(resolved, counts, for_evaluation=for_evaluation)
        drawn = draw(rows, _ROWS_A_SAMPLE * (options.calib_size + MOST_HELD_OUT), options.seed)
        check_enough(name, len(drawn.first), counts, options.calib_size)
        return DrawnRows(name, drawn, counts)

    return patiently(from_the_start)


def _draw_for_evaluation(options: Options, *, is_chat_model: bool = False) -> DrawnRows:
    # The seed is calibration's. Jobs that name the same data are judged on the same samples.
    evaluation = replace(options, **evaluation_fields(options), seed=0)
    with reading_for_evaluation():
        return _draw(evaluation, is_chat_model=is_chat_model, for_evaluation=True)


def make_samples(drawn: Drawn, tokenizer: Any, options: Options) -> Samples:
    """Make the held-out samples first, so that they do not depend on calibration's, and then those."""
    is_chat_model = is_tuned_for_chat(tokenizer.chat_template, tokenizer.eos_token)
    data = judged_on = drawn.calibration or _draw(options, is_chat_model=is_chat_model)
    if options.eval_dataset:
        judged_on = drawn.evaluation or _draw_for_evaluation(options, is_chat_model=is_chat_model)
        made = take(judged_on.rows.last, SampleMaker(tokenizer, options.seq_len))
        wanted = list(islice(made, MOST_OF_EVAL_DATASET))
    else:
        wanted = spare_samples(data.rows, tokenizer, options.seq_len)

    maker = SampleMaker(tokenizer, options.seq_len)
    calibration, held_out = HeldOut(wanted).keep_apart(take(data.rows.first, maker), options.calib_size)
    _check_samples(len(calibration), maker, replace(options, dataset=data.dataset))
    warnings = _warnings(data, maker)

    if options.eval_dataset:
        _check_evaluation_samples(judged_on.dataset, len(wanted), len(held_out))
    if len(held_out) < FEWEST_HELD_OUT and not options.eval_dataset and data.dataset not in NEED_NO_DOWNLOAD:
        builtin = replace(options, dataset=BUILTIN, calib_size=1)
        judged_on = _draw(builtin, is_chat_model=is_chat_model)
        held_out = spare_samples(judged_on.rows, tokenizer, options.seq_len)
    elif len(held_out) < len(wanted):
        warnings.append(
            f"Calibration needs most of {data.dataset}, so only {len(held_out)} of {len(wanted)} samples stay "
            "held out. For figures that compare with other runs, lower --calib-size or use more data."
        )
    return Samples(
        equal_length_batches(calibration, options.batch_size),
        held_out,
        judged_on.dataset,
        tuple(warnings),
        drawn_from=data.dataset,
        held_out_is_chat=judged_on.is_chat,
    )


def _check_evaluation_samples(dataset: str, made: int, apart: int) -> None:
    if not made:
        raise JobRefused(
            f"The rows of {dataset} are one token long, or unknown to the tokenizer.",
            "Give --eval-dataset longer texts.",
        )
    if not apart:
        raise JobRefused(
            f"Calibration takes every sample of {dataset}, so none is left to judge the export on.",
            "Give --eval-dataset other text, or lower --calib-size.",
        )


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(
            folder, trust_remote_code=trust_remote_code, truncation_side="right"
        )
    except Exception as error:  # each tokenizer backend has its own
        fix = "Check its tokenizer files."
        if "trust_remote_code" in str(error):
            fix = "Pass --trust-remote-code."
        raise JobRefused(
            f"The tokenizer in {folder} cannot be loaded: {one_line(error, 200)}. {fix}"
        ) from error


def check_token_ids(samples: Samples, folder: Path) -> None:
    """Refuse a tokenizer whose ids exceed the model's vocabulary.

    On a GPU, an id beyond the embedding is an assertion in a kernel, which names no cause.
    """
    config = json.loads((folder / "config.json").read_bytes())
    size = (config.get("text_config") or config).get("vocab_size")
    largest = max(map(max, chain(*samples.batches, samples.held_out)))
    if isinstance(size, int) and largest >= size:
        raise JobRefused(
            f"The tokenizer in {folder} gives the token id {largest}, and the model's vocab_size is {size}.",
            "Use the tokenizer that the model was trained with.",
        )


def equal_length_batches(samples: list[Tokens], batch_size: int) -> list[list[Tokens]]:
    """Return batches, longest first, so that dealing them out in turn gives the ranks similar work."""
    batches = []
    for _, equally_long in groupby(sorted(samples, key=len, reverse=True), key=len):
        group = list(equally_long)
        for start in range(0, len(group), batch_size):
            batches.append(group[start : start + batch_size])
    return batches


def _check_samples(made: int, maker: SampleMaker, options: Options) -> None:
    if maker.unknown > made:
        raise JobRefused(
            f"The model's tokenizer finds no known tokens in most rows of {options.dataset}.",
            "Check that the model's folder has its tokenizer files, such as tokenizer.json.",
        )
    if made == options.calib_size:
        return
    fewer = f"Pass --calib-size {made}, or use" if made else "Use"
    if maker.repeated > maker.too_short:
        reason, fix = f"the other rows drawn repeat them in {options.seq_len} tokens", "more varied data"
    else:
        reason, fix = "the other rows drawn are one token long, or unknown to the tokenizer", "longer texts"
    cause = (
        f"{options.dataset} gives {made} distinct samples, not the {options.calib_size} asked for: {reason}."
    )
    raise JobRefused(cause, f"{fewer} {fix}.")


def _warnings(data: DrawnRows, maker: SampleMaker) -> list[str]:
    warnings = []
    # wikitext's blank rows are its paragraph breaks, and nothing that the user could mend.
    if data.counts.blank and not is_named(data.dataset):
        warnings.append(data.counts.describe_blank())
    if passed_over := maker.repeated + maker.too_short + maker.unknown:
        warnings.append(
            f"Rows replaced by others, as they gave a repeated sample or hardly any tokens: {passed_over}."
        )
    if maker.shortened:
        warnings.append(
            f"Samples that skip most of a long opening which they share, such as a system prompt: {maker.shortened}. "
            "A larger --seq-len keeps more of it."
        )
    return warnings
