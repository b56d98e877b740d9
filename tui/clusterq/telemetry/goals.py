"""Whether a metric should be low or high, as far as its name tells."""

import math
import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Literal

from clusterq.telemetry import names

Goal = Literal["min", "max"]
GoalOf = Callable[[str], Goal | None]

# Names are matched in lower case, with _ between their words.
_LOW = re.compile(
    r"(?:^|_)(?:ppl|perplexity|wer|cer|[rl]?mse|mae|mape|bp[bcd]|fid|lpips|ece|eer|regret|err|error)\d*(?:_|$)"
)
_HIGH = re.compile(
    r"(?:^|_)(?:acc|accuracy|rew|rewards?|returns?|scores?|(?:sacre)?bleu|chrf|rouge\w*|meteor|cider|f1|"
    r"au(?:c|roc|prc)|m?iou|dice|psnr|ssim|m?ap|top_?\d|prec|precision|recall|r2|mrr|ndcg|mcc|matthews|"
    r"pearson\w?|spearman\w?|exact_match|em|pass_(?:at_)?\d|(?:win|success|hit)_rate)\d*(?:_|$)"
)
# With one of these, the number describes a measure or sets it up, and says nothing of how good the model is.
_NO_GOAL = re.compile(
    r"(?:^|_)(?:std\w*|var|variance|scale|scaler|scaling|weight|coeff?|coefficient|lambda|factor|threshold|time|"
    r"runtime|steps|interval|size|code|count|len|length|rejected|grad|mixed)(?:_|$)"
)


@lru_cache(maxsize=4096)
def goal_of(name: str) -> Goal | None:
    """Return None for a number that is neither, such as a learning rate or a norm."""
    words = names.words_of(name)
    if _NO_GOAL.search(words):
        return None
    # Reinforcement learning prints its rewards under objective/.
    if words.startswith("objective_") and "loss" not in words:
        words = words.removeprefix("objective_")
    # A loss may be named after what it serves, as dice_loss is, and an error after a score, as top1_error is.
    if names.is_loss(words) or (_LOW.search(words) and words not in ("err", "error")):
        return "min"
    return "max" if _HIGH.search(words) else None


def best_of(values: Iterable[float], goal: Goal) -> float | None:
    """Return the best finite value, if there is one."""
    choose = min if goal == "min" else max
    return choose(filter(math.isfinite, values), default=None)
