"""Where a micro batch's tokens are: in their samples, in their documents, and among the ranks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mpcore.config import ModelConfig
from mpcore.kernels.documents import Documents
from mpcore.models.cache import KVCache
from mpcore.models.rotary import rotation
from mpcore.parallel import ParallelState
from mpcore.parallel.regions import own_tokens


def token_shares(state: ParallelState) -> int:
    """The ranks among which the tokens of the residual stream are split."""
    return state.cp.size * (state.tp.size if state.sequence_parallel else 1)


class Positions:
    """Activations are [tokens, hidden]: this CP rank's part of each row, one row after another."""

    def __init__(
        self,
        config: ModelConfig,
        state: ParallelState,
        tokens: Tensor,
        sample_ids: Tensor | None,
        document_starts: Tensor | None,
        cache: KVCache | None,
    ) -> None:
        if cache and (state.layout.least_ranks > 1 or document_starts is not None):
            raise ValueError("a KV cache needs the whole model on one rank, and one document")
        (self.rows, length), self._state, self.cache = tokens.shape, state, cache
        start = cache.advance(length) if cache else 0
        config.check_sequence_length(start + length)
        # Ranks need equal shares. Attention is causal, so tokens added at the end change nothing.
        self._padded = length + -length % token_shares(state)
        share = self._padded // state.cp.size
        self.own_length = min(max(length - state.cp.rank * share, 0), share)
        """Of this CP rank's part of a row, without the padding."""

        indices = torch.arange(start, start + self._padded, device=state.device)
        self.token_ids = None
        """For dropout, where it is on: a number for each of this rank's tokens that is unique in the whole run."""
        if sample_ids is not None:
            self.token_ids = own_tokens(self.own((sample_ids[:, None].long() << 24) + indices, 0).flatten(), state)
        self.documents = None
        if document_starts is not None:
            self.documents = Documents(self._pad(document_starts.bool(), 0) | (indices == 0))
            indices = self.documents.positions
        self._indices = indices
        self.rotation = rotation(config, indices, start + length) if config.position_embedding == "rope" else None
        """Of one whole row or, with documents, of all rows one after another."""

    def own(self, x_BS: Tensor, filler: int) -> Tensor:
        """This CP rank's part of each row."""
        return self._pad(x_BS, filler).chunk(self._state.cp.size, dim=1)[self._state.cp.rank]

    def own_indices(self) -> Tensor:
        """The position of each token of this rank's residual stream."""
        whole = self._indices.view(-1, self._padded).expand(self.rows, -1)
        return own_tokens(self.own(whole, 0).flatten(), self._state)

    def _pad(self, x_BS: Tensor, filler: int) -> Tensor:
        return F.pad(x_BS, (0, self._padded - x_BS.shape[1]), value=filler)
