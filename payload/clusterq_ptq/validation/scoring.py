"""From final states to each sample's loss, KL divergence and likeliest tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from clusterq_ptq.data.tokens import Tokens
from clusterq_ptq.job import QuantizationJob
from clusterq_ptq.sources.skeleton import Skeleton
from clusterq_ptq.spec.chunks import LOGITS_A_CHUNK
from clusterq_ptq.storage.checkpoint import Tensors
from clusterq_ptq.validation.arithmetic import Arithmetic
from clusterq_ptq.validation.runners import FinalStates, Runner
from clusterq_ptq.validation.sides import Side


@dataclass(frozen=True)
class Score:
    """How one model did on one sample. Each of the sample's tokens but the first is predicted."""

    loss: float  # This and the next are sums over those tokens, in nats.
    kl: float  # from the source
    likeliest: Tokens


@dataclass(frozen=True)
class _Model:
    arithmetic: Arithmetic
    states: FinalStates
    own_weights: Tensors  # those outside the layers in which the two sides differ

    def put_into(self, skeleton: Skeleton) -> None:
        skeleton.put_outside(lambda _: self.own_weights)


def score(
    job: QuantizationJob,
    skeleton: Skeleton,
    runner: Runner,
    sides: list[Side],
    states: dict[Arithmetic, FinalStates],
) -> list[list[Score]]:
    """Return the samples' scores with each arithmetic of each side. The source is first. This is a collective."""
    source = sides[0]
    differing = set()
    for side in sides:
        differing |= {name for name, weight in side.outside.items() if weight is not source.outside[name]}

    by_sample: dict[int, list[Score]] = {}
    with source.outside_in() as of_source, runner.without_layers() as forward:
        models = []
        for side in sides:
            weights = of_source if side is source else side.outside
            own_weights = {name: weights[name].to(skeleton.device) for name in differing}
            models += [_Model(arithmetic, states[arithmetic], own_weights) for arithmetic in side.arithmetics]
        for batch in models[0].states:
            by_sample |= _score_batch(skeleton, runner, models, batch, forward)

    for of_rank in job.ranks.gather(by_sample):
        by_sample |= of_rank
    in_order = [by_sample[number] for number in range(len(runner.samples))]
    return [list(of_model) for of_model in zip(*in_order, strict=True)]


def _score_batch(
    skeleton: Skeleton, runner: Runner, models: list[_Model], batch: int, forward: Callable[[], Any]
) -> dict[int, list[Score]]:
    numbers = runner.batches[batch]
    lengths = [len(runner.samples[number]) - 1 for number in numbers]
    predicted_tokens = [token for number in numbers for token in runner.samples[number][1:]]
    next_tokens = torch.tensor(predicted_tokens, device=skeleton.device)
    unpadded = []
    for model in models:
        rows = model.states[batch].get()
        unpadded.append(torch.cat([row[:length] for row, length in zip(rows, lengths, strict=True)]))

    # For each model and token: the loss, the KL and the likeliest token. The host waits for them only once.
    figures = torch.empty(len(models), 3, len(next_tokens), dtype=torch.float64, device=skeleton.device)
    vocabulary = skeleton.model.config.get_text_config().vocab_size
    step = max(1, LOGITS_A_CHUNK // vocabulary)
    for start in range(0, len(next_tokens), step):
        chunk = slice(start, start + step)
        for model, states, (loss, kl, likeliest) in zip(models, unpadded, figures, strict=True):
            model.put_into(skeleton)
            with model.arithmetic.running(skeleton.outside):
                predicted = runner.head.log_probabilities(states[chunk], forward)
            if model is models[0]:
                expected, probabilities = predicted, predicted.exp()
            loss[chunk] = -predicted.gather(1, next_tokens[chunk, None])[:, 0]
            # A model may rule a token out with a logit of minus infinity.
            kl[chunk] = (expected - predicted).mul_(probabilities).masked_fill_(probabilities == 0, 0).sum(1)
            likeliest[chunk] = predicted.argmax(1)

    scores = {}
    for number, of_sample in zip(numbers, torch.split(figures.cpu(), lengths, dim=2), strict=True):
        scores[number] = [
            Score(float(loss.sum()), float(kl.sum()), likeliest.long().tolist())
            for loss, kl, likeliest in of_sample
        ]
    return scores
