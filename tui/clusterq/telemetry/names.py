"""What the name of a number tells about it."""

import re
from collections.abc import Iterable
from functools import lru_cache

# Names are matched in lower case, with _ between their words.
_EVALUATION = re.compile(
    r"(?:^|_)(?:eval\w*?|val|vali|valid|validation|validate|validating|test|testing|dev)(?:_|$)"
)
_LOSS = re.compile(
    r"loss|(?:^|_)(?:nll|xent|cross_entropy|ce|objf|objective|elbo|mse)(?:_|$)"
    r"|^l_[a-z]+|^(?:(?:train|avg|average|total)_)?cost$"
)
_QUALITY = re.compile(
    r"(?:^|_)(?:acc\w*|ppl|perplexity|rew|rewards?|returns?|score|bleu|wer|cer|f1|auc|m?iou|dice|psnr|"
    r"ssim|map\d*|top_?\d|prec\d*|recall|[rl]?mse|mae|bp[bcd])(?:_|$)"
    # By itself, an error is more often a failure's code.
    r"|(?:^|_)(?:train\w*|val\w*|test|eval|dev|l\d|abs|rel\w*|mean|avg)_err(?:or)?(?:_|$)|err(?:or)?_rate"
)
# With one of these, a name that holds a measure is a setting or some other number.
_NOT_A_MEASURE = re.compile(
    r"(?:^|_)(?:scale|scaler|scaling|weights?|coeff?|coefficient|lambda|factor|type|fn|func|function|"
    r"threshold|time|steps|interval|freq|window|alpha|beta|gamma|eps|tokens|size|code|accum\w*|accel\w*)(?:_|$)"
    r"|(?:^|_)(?:if|whether|from|improved|decreased|increased)(?:_|$)"
)
_PLAIN_LOSS = re.compile(
    r"(?:(?:train|training|trn|tr|lm|tot|total|reduced|step|batch|global)_)*loss(?:_(?:step|train|total|all))?"
)
_MEAN = re.compile(r"(?:^|_)(?:avg|average|mean|running|smoothed|smooth|ema|epoch)(?:_|$)")
# A record so far starts at infinity.
_RECORD = re.compile(r"(?:^|_)(?:best|lowest)(?:_|$)|^(?:min|max)_")
_LIKE_A_LOSS = re.compile(r"(?:^|_)(?:ppl|perplexity|rmse|mae|bp[bcd])(?:_|$)")
# What only reinforcement learning, preference tuning, GANs and annealed penalties log.
_MOVING_TARGET = re.compile(
    r"(?:^|_)(?:rew|rewards?|returns?|episodes?|critic|actor|policy|pg|td|vf|kld?|adv|adversarial|gan|"
    r"gen|generator|disc|discriminator|[dgq]\d?|value_loss)(?:_|$)"
)
_LEARNING_RATE = re.compile(r"(?:^|_)(?:lr\d*|learning_?rate|lrate|l_r)(?:_|$)")
_PER_SECOND = r"(?:_|_?per_?)(?:s|sec|second)(?:_|$)"
_SAMPLES = r"(?:sample|image|img|im|example|ex|seq|sequence|word|frame|record|sent)s?"
# The best first.
_THROUGHPUTS = (
    re.compile(rf"tok(?:en)?s?(?:_per_gpu|_gpu)?{_PER_SECOND}|(?:^|_)(?:tps|wps|tgs)(?:_|$)"),
    re.compile(r"throughput(?!.*flop)"),
    re.compile(rf"{_SAMPLES}{_PER_SECOND}|(?:^|_)[ifs]ps(?:_|$)"),
    re.compile(rf"(?:it|iter|step|batch|batche|update)s?{_PER_SECOND}|(?:^|_)(?:speed|ups)(?:_|$)|flop"),
)
_WORD_BREAK = re.compile(r"(?<=[a-z]{2})(?=[A-Z])|[^A-Za-z0-9]+")


@lru_cache(maxsize=4096)
def words_of(name: str) -> str:
    """Return the name in lower case, with _ between its words."""
    return _WORD_BREAK.sub("_", name).strip("_").lower()


@lru_cache(maxsize=4096)
def is_evaluation(name: str) -> bool:
    words = words_of(name)
    # The val of a meter is its latest value.
    return bool(_EVALUATION.search(words)) and not re.match(r"train_.*_val$", words)


def is_loss(name: str) -> bool:
    words = words_of(name)
    return bool(_LOSS.search(words)) and not _NOT_A_MEASURE.search(words)


def is_measure(name: str) -> bool:
    """Tell whether the name says how well a model does, as a loss or an accuracy does."""
    words = words_of(name)
    return bool(_LOSS.search(words) or _QUALITY.search(words)) and not _NOT_A_MEASURE.search(words)


def is_of_moving_target(name: str) -> bool:
    """Tell whether the name is of a training whose objective shifts, so that its loss may rise by design."""
    return bool(_MOVING_TARGET.search(words_of(name)))


def is_learning_rate(name: str) -> bool:
    return bool(_LEARNING_RATE.search(words_of(name)))


def is_throughput(name: str) -> bool:
    return any(form.search(words_of(name)) for form in _THROUGHPUTS)


def choose_loss(lengths: dict[str, int]) -> str | None:
    """Return the name of the training loss, given each series' number of points.

    A summary that comes once or for each epoch gives way to a loss that comes far more often.
    """
    losses = [name for name in lengths if is_loss(name) and not _RECORD.search(words_of(name))]
    most = max((lengths[name] for name in losses), default=0)

    def rank(name: str) -> tuple[bool, ...]:
        words = words_of(name)
        is_rare = lengths[name] * 3 < most or (lengths[name] == 1 and most > 1)
        return (
            is_rare,
            not _PLAIN_LOSS.fullmatch(words),
            # The mean of the whole loss is better than a part of it.
            not _PLAIN_LOSS.fullmatch(_MEAN.sub("_", words).strip("_")),
            "total" not in words,
            "loss" not in words,
            bool(_MEAN.search(words)),
        )

    return min(losses, key=rank, default=None)


def choose_like_a_loss(lengths: dict[str, int]) -> str | None:
    """Return the name of a repeated measure that falls as a loss does, for a log that has no loss."""
    repeated = (name for name, length in lengths.items() if length > 1)
    return next((name for name in repeated if _LIKE_A_LOSS.search(words_of(name))), None)


def choose_learning_rate(names: Iterable[str]) -> str | None:
    rates = filter(is_learning_rate, names)
    return min(rates, key=lambda name: bool(re.search("min|base|max|init", name.lower())), default=None)


def choose_throughput(lengths: dict[str, int]) -> str | None:
    """Return the best name for the throughput. A figure for the whole run, given once at its end, is none."""
    most = max(lengths.values(), default=0)
    for form in _THROUGHPUTS:
        for name, length in lengths.items():
            if form.search(words_of(name)) and (length > 1 or most <= 2):
                return name
    return None
