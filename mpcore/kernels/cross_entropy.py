"""Cross-entropy over one rank's columns of the logits, in two halves, so that ranks can combine in between.

Only the first `width` columns count; the rest are padding. A target outside [0, width) belongs to another rank.
"""

import torch
from torch import Tensor

_CACHED_ELEMENTS = 1 << 18


def logit_statistics(logits_TV: Tensor, targets_T: Tensor, width: int) -> Tensor:
    """[2, T] in fp32: each row's log-sum-exp, and its target's logit or 0."""
    here = (targets_T >= 0) & (targets_T < width)
    picked = logits_TV.gather(1, torch.where(here, targets_T, 0)[:, None])[:, 0].float()
    log_sum = torch.cat([logits_TV[rows, :width].float().logsumexp(dim=1) for rows in _row_blocks(logits_TV)])
    return torch.stack([log_sum, torch.where(here, picked, 0.0)])


def logit_gradient_(logits_TV: Tensor, targets_T: Tensor, width: int, log_sum_T: Tensor, scale_T: Tensor) -> None:
    """Overwrites the logits with (softmax - one-hot) x scale."""
    columns = torch.arange(logits_TV.shape[1], dtype=torch.float32, device=logits_TV.device)
    for rows in _row_blocks(logits_TV):
        softmax = logits_TV[rows].float().sub_(log_sum_T[rows, None]).exp_()
        one_hot = (columns - targets_T[rows, None].float()).eq_(0)  # as floats, where a CPU's masks are slow
        logits_TV[rows] = softmax.sub_(one_hot).mul_(scale_T[rows, None])
    if width < len(columns):
        logits_TV[:, width:] = 0


def _row_blocks(logits_TV: Tensor) -> list[slice]:
    """Blocks whose fp32 temporaries stay in a CPU's cache. The compiler makes none."""
    if torch.compiler.is_compiling():
        return [slice(None)]
    height = max(_CACHED_ELEMENTS // logits_TV.shape[1], 1)
    return [slice(start, start + height) for start in range(0, len(logits_TV), height)]
