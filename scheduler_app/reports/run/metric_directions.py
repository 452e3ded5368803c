"""Which way is better, as a metric's name suggests."""

import re

LOWER_IS_BETTER = re.compile(
    r"loss|err|perplexity|entropy|bits|(?<![a-z])(ppl|bp[bc]|nll|r?mse|mae|mape|[wc]er|fid)(?![a-z])", re.I
)
HIGHER_IS_BETTER = re.compile(
    r"accura|precision|recall|score|reward|bleu|rouge|likelihood"
    r"|(?<![a-z])(acc|auc|auroc|f1|m?ap|m?iou|dice|psnr|ssim|ndcg|mrr|r2|top_?\d)(?![a-z])",
    re.I,
)
# What a model takes to run. A rate, such as tokens_per_second, is no expense.
EXPENSE = re.compile(
    r"latenc|duration|elapsed|memory|(?<![a-z])(?<!per.)(cost|(run)?time|seconds|secs|ms)(?![a-z])", re.I
)


def suggests_higher(name: str) -> bool:
    """Whether higher is better. It is, unless the name says otherwise."""
    if LOWER_IS_BETTER.search(name):
        return False
    return bool(HIGHER_IS_BETTER.search(name)) or not EXPENSE.search(name)
