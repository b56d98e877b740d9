"""A few prompts, answered by the source and by the export.

The prompts are these and never the user's data, since the answers go into the model card.
"""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import torch

from clusterq_ptq.data.samples import load_tokenizer
from clusterq_ptq.data.tokens import Tokens
from clusterq_ptq.job import QuantizationJob
from clusterq_ptq.sources.skeleton import Skeleton
from clusterq_ptq.spec.data.choice import is_tuned_for_chat
from clusterq_ptq.spec.errors import JobRefused, is_machine_fault, one_line
from clusterq_ptq.spec.report import GENERATED, TEACHER_FORCED, AnswerReport
from clusterq_ptq.spec.source.files import LocalFolder
from clusterq_ptq.validation.sides import Side, layers_on_demand

# Each with an answer to follow, for a model that is too large to write its own.
_QUESTIONS = {
    "Why is the sky blue?": "The sky is blue because the air scatters blue light more than red light.",
    "What is 17 + 25?": "17 + 25 = 42.",
    "Write a Python function that adds two numbers.": "```python\ndef add(a, b):\n    return a + b\n```",
}
_OPENINGS = {
    "The sky is blue because": " the air scatters blue light more than red light.",
    "Monday, Tuesday, Wednesday,": " Thursday, Friday, Saturday and Sunday.",
    "def add(a, b):": "\n    return a + b",
}
_MOST_NEW_TOKENS = 32


@dataclass(frozen=True)
class Prompt:
    text: str
    tokens: Tokens
    answer: Tokens


class Answers:
    """Building one is a collective. Only rank 0 has the tokenizer, and so only it gets the answers."""

    def __init__(self, job: QuantizationJob, skeleton: Skeleton) -> None:
        self._job, self._skeleton = job, skeleton
        self._new_tokens = min(_MOST_NEW_TOKENS, job.options.seq_len // 2)
        self._tokenizer: Any = None
        self._prompts = job.ranks.on_rank_zero(self._make_prompts)

    @property
    def samples(self) -> list[Tokens]:
        """Return the prompts with their given answers, to be run along with the held-out samples."""
        return [prompt.tokens + prompt.answer for prompt in self._prompts]

    def generate(self, side: Side) -> list[str] | None:
        """Let a side write its answers greedily. Return None if its layers were not kept, or it cannot."""
        if not side.kept or not self._prompts:
            return None
        skeleton, stop_tokens = self._skeleton, self._stop_tokens()
        longest = max(len(prompt.tokens) for prompt in self._prompts)
        tokens = torch.zeros(len(self._prompts), longest, dtype=torch.long)
        mask = torch.zeros_like(tokens)
        for row, prompt in enumerate(self._prompts):
            tokens[row, -len(prompt.tokens) :] = torch.tensor(prompt.tokens)
            mask[row, -len(prompt.tokens) :] = 1

        with side.outside_in():
            try:
                with layers_on_demand(skeleton, side.kept.fetch, side.arithmetics[0]):
                    written = skeleton.model.generate(
                        input_ids=tokens.to(skeleton.device),
                        attention_mask=mask.to(skeleton.device),
                        max_new_tokens=self._new_tokens,
                        eos_token_id=stop_tokens or None,
                        pad_token_id=0,
                        do_sample=False,
                        repetition_penalty=1.0,
                        use_cache=True,
                        disable_compile=True,
                    )
            except Exception as error:  # A model's own code may have no cache that works.
                if is_machine_fault(error):
                    raise
                self._job.events.say(
                    f"the model cannot generate here, so it follows given answers: {one_line(error)}"
                )
                return None
        answers = []
        for row in written[:, longest:].tolist():
            answers.append(self._decode(list(takewhile(lambda token: token not in stop_tokens, row))))
        return answers

    def generated(self, of_source: list[str], of_export: list[str]) -> list[AnswerReport]:
        return self._side_by_side(of_source, of_export, GENERATED)

    def teacher_forced(self, of_source: list[Tokens], of_export: list[Tokens]) -> list[AnswerReport]:
        """Return the answers that are made of each side's likeliest tokens along `samples`."""
        if not self._tokenizer:
            return []
        return self._side_by_side(
            self._along_answers(of_source), self._along_answers(of_export), TEACHER_FORCED
        )

    def _along_answers(self, likeliest: list[Tokens]) -> list[str]:
        pairs = zip(self._prompts, likeliest, strict=True)
        return [self._decode(tokens[-len(prompt.answer) :]) for prompt, tokens in pairs]

    def _side_by_side(self, of_source: list[str], of_export: list[str], kind: str) -> list[AnswerReport]:
        rows = zip(self._prompts, of_source, of_export, strict=True)
        return [
            AnswerReport(prompt=prompt.text, source=source, export=export, kind=kind)
            for prompt, source, export in rows
        ]

    def _decode(self, tokens: Tokens) -> str:
        # An embedding often has more rows than its tokenizer has tokens.
        known = len(self._tokenizer)
        decodable = [token for token in tokens if token < known]
        return str(self._tokenizer.decode(decodable, skip_special_tokens=True))

    def _stop_tokens(self) -> Tokens:
        settings = LocalFolder(self._job.workspace.checkpoint).table("generation_config.json")
        listed = settings.get("eos_token_id")
        tokens = [self._tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])]
        return [token for token in tokens if isinstance(token, int)]

    def _make_prompts(self) -> list[Prompt]:
        """Return the prompts that the model can take, by the export's own tokenizer."""
        job, config = self._job, self._skeleton.model.config.get_text_config()
        try:
            tokenizer = load_tokenizer(job.workspace.checkpoint, job.options.trust_remote_code)
        except JobRefused:  # Verification names a missing file.
            return []
        self._tokenizer = tokenizer
        is_chat_model = is_tuned_for_chat(tokenizer.chat_template, tokenizer.eos_token)
        positions = getattr(config, "max_position_embeddings", None)
        prompts = []
        for text, given_answer in (_QUESTIONS if is_chat_model else _OPENINGS).items():
            tokens = _as_question(text, tokenizer) if is_chat_model else _as_opening(text, tokenizer)
            answer = tokenizer.encode(given_answer, add_special_tokens=False)[: self._new_tokens]
            is_too_long = positions and len(tokens) + self._new_tokens > positions
            if tokens and answer and not is_too_long and max(tokens + answer) < config.vocab_size:
                prompts.append(Prompt(text, tokens, answer))
        return prompts


def _as_question(text: str, tokenizer: Any) -> Tokens:
    turns = [{"role": "user", "content": text}]
    try:
        # A reasoning model would spend all its tokens before it answers.
        asked = tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, enable_thinking=False, tokenize=False
        )
    except Exception:  # a template can raise anything
        return _as_opening(text, tokenizer)
    return list(tokenizer.encode(asked, add_special_tokens=False))


def _as_opening(text: str, tokenizer: Any) -> Tokens:
    tokens = list(tokenizer.encode(text))
    return tokens[:-1] if tokens[-1:] == [tokenizer.eos_token_id] else tokens
