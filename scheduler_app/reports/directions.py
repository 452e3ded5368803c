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
