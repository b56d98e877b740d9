"""Which data a job reads: chats or plain text, as suits the model, and what it is judged on."""

import contextlib
from collections.abc import Iterator
from typing import Any

from clusterq_ptq.spec.data.named import AUTO, BUILTIN, BUILTIN_CHATS, BUILTIN_TEXT, is_named
from clusterq_ptq.spec.errors import JobRefused
from clusterq_ptq.spec.source.files import ModelFiles
from clusterq_ptq.spec.source.remote_code import TOKENIZER_CONFIG
from clusterq_ptq.spec.source.side_files import eos_token_of

# What each name stands for with a base model, and with one that is tuned for chats.
FOLLOW_THE_MODEL = {AUTO: ("cnn_dailymail", "ultrachat"), BUILTIN: (BUILTIN_TEXT, BUILTIN_CHATS)}
_TEMPLATE_FILE = "chat_template.jinja"


def resolve_dataset(dataset: str, is_chat_model: bool) -> str:
    if dataset not in FOLLOW_THE_MODEL:
        return dataset
    text, chats = FOLLOW_THE_MODEL[dataset]
    return chats if is_chat_model else text


def is_tuned_for_chat(template: object, eos_token: object) -> bool:
    """Return whether a tokenizer with this chat template and last token is an instruction-tuned model's."""
    # Qwen's base models carry the template of its tuned ones, but do not stop where that ends a turn.
    is_base = "<|im_end|>" in str(template) and eos_token == "<|endoftext|>"
    return bool(template) and not is_base


def has_chat_tokenizer(files: ModelFiles) -> bool:
    """Tell from the tokenizer's files what the job tells from the loaded tokenizer."""
    template = files.table(TOKENIZER_CONFIG).get("chat_template")
    if files.has(_TEMPLATE_FILE):
        template = files.read(_TEMPLATE_FILE).decode(errors="replace")
    return is_tuned_for_chat(template, eos_token_of(files))


def evaluation_fields(job: Any) -> dict[str, Any]:
    """Return the changes to a job's options with which `--eval-dataset` is read and checked like `--dataset`."""
    shared_column = None if is_named(job.eval_dataset) else job.text_column
    return {
        "dataset": job.eval_dataset,
        "dataset_config": job.eval_dataset_config,
        "dataset_split": job.eval_dataset_split,
        "text_column": job.eval_text_column or shared_column,
        "calib_size": 1,
    }


def with_evaluation_flags(advice: str) -> str:
    advice = advice.replace("Give --dataset-", "Give --eval-dataset-")
    return advice.replace("--text-column", "--eval-text-column")


@contextlib.contextmanager
def reading_for_evaluation() -> Iterator[None]:
    """Make a refusal name the flags of `--eval-dataset`."""
    try:
        yield
    except JobRefused as error:
        raise JobRefused(error.cause, with_evaluation_flags(error.fix)) from error
