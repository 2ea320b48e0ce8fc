"""N-gram lookup (prompt lookup decoding): predict that the text goes on as it did before."""

import torch
import torch.nn.functional as F

from draftsmith.kernel.binding import BLOCK_SIZE
from draftsmith.ops.kv_cache import CacheSize
from draftsmith.spec.drafters.base import Candidates, Drafter, DraftInputs, Frontier, History

LONGEST_MATCH = 12
# Where there is a match of this length, shorter ones do not count.
NGRAM_LENGTH = 3
# Only this many of the latest matches vote.
MAX_MATCHES = 16
# A vote grows by these factors with each token of the match, and from each match to the next.
LENGTH_FACTOR = 3.0
RECENCY_FACTOR = 1.1
# A graph pays for each column that it may search. So a batch shares this many last ones, and each has at least the few.
SEARCHED_COLUMNS = 16_384
FEWEST_SEARCHED_COLUMNS = 4096


class LookupDrafter(Drafter):
    """Each earlier occurrence of the text's end votes for the token that followed it."""

    name = "lookup"
    depth = 32
    free = True
    capturable = True

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def allocate(self, size: CacheSize, history: History) -> None:
        self.recency = (RECENCY_FACTOR ** -torch.arange(MAX_MATCHES)).to(self.device)

    def begin(self, inputs: DraftInputs) -> None:
        sequences, blocks = inputs.block_tables.shape
        searched = min(blocks * BLOCK_SIZE, max(FEWEST_SEARCHED_COLUMNS, SEARCHED_COLUMNS // sequences))
        self.columns = torch.arange(searched, device=self.device)
        roots = inputs.lengths.clamp(max=searched - 1)  # Columns count from the first that is searched.
        self.text = inputs.tokens_at(inputs.lengths - roots + self.columns)
        # An occurrence must end before the root, so that a token follows it.
        self.earlier = self.text.where(self.columns < roots, -1)[:, None]  # [sequences, 1, columns]
        windows = F.pad(self.text, (LONGEST_MATCH - 1, 0), value=-1).unfold(1, LONGEST_MATCH, 1)
        suffix = windows.take_along_dim(roots[..., None], dim=1)  # [sequences, 1, LONGEST_MATCH]
        matches = (windows == suffix).flip(2).cumprod(2).sum(2)
        #: `[sequences, width, columns]`: how many last tokens of a node's text also end at each column.
        self.matches = matches[:, None] * (self.earlier >= 0)

    def expand(self, frontier: Frontier, count: int) -> Candidates:
        if frontier.depth:
            of_parents = self.matches.take_along_dim(frontier.parents[..., None], dim=1)
            extended = F.pad(of_parents, (1, -1)).clamp(max=LONGEST_MATCH - 1) + 1
            self.matches = extended * (self.earlier == frontier.tokens[..., None])
        shortest = torch.where(self.matches.amax(2, keepdim=True) >= NGRAM_LENGTH, NGRAM_LENGTH, 1)
        following = (self.matches >= shortest) * (self.columns + 1)
        latest = following.topk(MAX_MATCHES).values  # [sequences, width, MAX_MATCHES], and 0 for no match
        lengths = self.matches.gather(2, (latest - 1).clamp(min=0)) * (latest > 0)
        votes = LENGTH_FACTOR**lengths * self.recency * (latest > 0)
        tokens = self.text.gather(1, latest.flatten(1)).view_as(latest)
        shares = votes / votes.sum(2, keepdim=True).clamp(min=1)
        return Candidates(tokens, shares, lengths.amax(2))
