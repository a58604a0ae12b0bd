"""Cross-entropy over one rank's columns of the logits, in two halves, so that ranks can combine in between.

Only the first `width` columns count; the rest are padding. A target outside [0, width) belongs to another rank.
"""

import torch
from torch import Tensor


def logit_statistics(logits_TV: Tensor, targets_T: Tensor, width: int) -> Tensor:
    """[2, T] in fp32: each row's log-sum-exp, and its target's logit or 0."""
    here = (targets_T >= 0) & (targets_T < width)
    picked = logits_TV.gather(1, torch.where(here, targets_T, 0)[:, None])[:, 0].float()
    return torch.stack([logits_TV[:, :width].float().logsumexp(dim=1), torch.where(here, picked, 0.0)])


def logit_gradient_(logits_TV: Tensor, targets_T: Tensor, width: int, log_sum_T: Tensor, scale_T: Tensor) -> None:
    """Overwrites the logits with (softmax - one-hot) x scale."""
    columns = torch.arange(logits_TV.shape[1], device=logits_TV.device)
    softmax = (logits_TV - log_sum_T[:, None]).exp_()
    gradient = torch.where(columns == targets_T[:, None], softmax - 1, softmax).mul_(scale_T[:, None])
    logits_TV.copy_(gradient.masked_fill_(columns >= width, 0) if width < len(columns) else gradient)
