"""Whether a higher value of a name in the logs is better."""

import re
from collections.abc import Mapping

from autocast import _arguments
from autocast.train.metrics import Metric

_WORDS = {
    False: "loss error err mse mae rmse mape msle crossentropy ce bce nll perplexity ppl "
    "divergence kl kld hinge huber distance wer cer",
    True: "acc accuracy auc auroc precision recall sensitivity specificity fmeasure fscore fbeta "
    "f1 f2 r2 iou miou dice jaccard similarity correlation mcc kappa bleu rouge psnr ssim",
}


def higher_is_better(name: str, metrics: Mapping[str, Metric]) -> bool | None:
    """Go by the metric that has the name, or else by its words. Return None if neither says.

    Words that fall come first, since a "dice_loss" is a loss.
    """
    metric = metrics.get(name, metrics.get(name.removeprefix("val_")))
    if metric is not None and metric._higher_is_better is not None:
        return metric._higher_is_better
    # Both spellings count, since "macroF1" has two words and "mIoU" one.
    words = set(re.findall("[fr][12]|[a-z]+", f"{_arguments.snake_case(name)} {name.lower()}"))
    return next((rises for rises, known in _WORDS.items() if words & set(known.split())), None)
