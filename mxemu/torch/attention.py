"""Attention as two products: scores and softmax in fp32, then the weights cast back for the second."""

import math

import torch
from torch import Tensor

from mxemu.torch.chip import Chip


def attention(
    chip: Chip,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, and the log of each row's sum of exponentials. PyTorch sends dropout another way."""
    scores = _scores(chip, query, key, is_causal, attn_mask, scale)
    # A row that is wholly masked attends to nothing, rather than giving NaN.
    normaliser = scores.logsumexp(-1, keepdim=True).nan_to_num(math.nan, math.inf, 0.0)
    weights = (scores - normaliser).exp().to(query.dtype)
    output = chip.multiply(weights, _per_head(value, query), query.dtype)
    # Models count on the output being laid out as the query is.
    return torch.empty_like(query).copy_(output), normaliser.squeeze(-1)


def attention_backward(
    chip: Chip,
    gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    normaliser: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    narrow, wide = query.dtype, _wide(query)
    weights = (_scores(chip, query, key, is_causal, attn_mask, scale) - normaliser[..., None]).exp()
    of_weights = chip.multiply(gradient, _per_head(value, query).mT, wide)
    shift = (gradient.to(wide) * output.to(wide)).sum(-1, keepdim=True)
    of_scores = (weights * (of_weights - shift)).to(narrow)
    factor = _factor(query, scale)

    def by_key_head(x: Tensor) -> Tensor:
        """The rows of all query heads that share a key head, so that one product sums over them."""
        return torch.unflatten(x, -3, (key.shape[-3], -1)).flatten(-3, -2)

    return (
        chip.multiply(of_scores, _per_head(key, query), narrow, alpha=factor),
        chip.multiply(by_key_head(of_scores).mT, by_key_head(query), narrow, alpha=factor),
        chip.multiply(by_key_head(weights.to(narrow)).mT, by_key_head(gradient), narrow),
    )


def _scores(
    chip: Chip, query: Tensor, key: Tensor, is_causal: bool, mask: Tensor | None, scale: float | None
) -> Tensor:
    scores = chip.multiply(query, _per_head(key, query).mT, _wide(query), alpha=_factor(query, scale))
    if is_causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    return scores if mask is None else scores + mask


def _per_head(x: Tensor, query: Tensor) -> Tensor:
    sharing = query.shape[-3] // x.shape[-3]
    return x if sharing == 1 else x.repeat_interleave(sharing, -3)


def _factor(query: Tensor, scale: float | None) -> float:
    return 1 / math.sqrt(query.shape[-1]) if scale is None else scale


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)
