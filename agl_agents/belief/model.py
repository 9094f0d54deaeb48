"""The likelihood of each goal cell, given any matcher's evidence along a route.

Visits are not conditionally independent: a colour shift, or a gap between patches, affects all of
them. So each visit adds vote vectors to the cells around it and features to an episode summary,
and the summary conditions the decoding of the summed votes.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from agl_agents.common.layers import Standardise
from agl_env.core.grid import ACTION_COUNT

VOTE_RADIUS = 2  # in rows and columns; a fixed window makes the weights independent of K
WINDOW_SIDE = 2 * VOTE_RADIUS + 1
VOTE_SIZE, SUMMARY_SIZE, HIDDEN_SIZE, DECODER_SIZE, PROBE_COUNT = 6, 32, 96, 16, 8
# The outputs of `Likelihood.vote` for the visited cell itself. Only the stop action reads them.
CENTRE_VOTE = slice(WINDOW_SIDE**2 // 2 * VOTE_SIZE, (WINDOW_SIDE**2 // 2 + 1) * VOTE_SIZE)


class VisitStatistics(NamedTuple):
    """The contribution of one visit, or the sum over the visited cells.

    Attributes:
        votes: [..., cells, VOTE_SIZE].
        summary: [..., SUMMARY_SIZE + 1]; the last element counts the visits.
    """

    votes: Tensor
    summary: Tensor

    @staticmethod
    def create_zeros(count: int, size: int, device: torch.device) -> VisitStatistics:
        """Return the statistics of `count` episodes on a `size` grid, before any visit."""
        votes = torch.zeros(count, size * size, VOTE_SIZE, device=device)
        return VisitStatistics(votes, torch.zeros(count, SUMMARY_SIZE + 1, device=device))

    def scale(self, weight: Tensor) -> VisitStatistics:
        """Multiply each entry by `weight` [..., 1]."""
        return VisitStatistics(self.votes * weight[..., None], self.summary * weight)


class Continuity(nn.Module):
    """Measures whether two successive patches are contiguous, which changes what a mismatch means.

    The probes are linear combinations of the two visits' evidence whose variance is low when the
    patches touch and high across a gap.
    """

    probes: Tensor

    def __init__(self, evidence_size: int) -> None:
        super().__init__()
        self.register_buffer("probes", torch.zeros(2 * evidence_size, ACTION_COUNT, PROBE_COUNT))

    def fit(self, previous: Tensor, current: Tensor, action: Tensor, touching: Tensor) -> None:
        """Minimise the ratio of the two variances, a generalised eigenproblem.

        Args:
            previous: [N, E], the evidence before each action.
            current: [N, E], the evidence after it.
            action: [N].
            touching: bool [N], whether the patches have no gap.
        """
        pairs = torch.cat([previous, current], -1).double()
        ridge = 1e-2 * torch.eye(pairs.shape[1]).to(pairs)
        for move in range(ACTION_COUNT):
            groups = [pairs[(action == move) & (touching == case)] for case in (True, False)]
            if all(map(len, groups)):
                touching_moment, gap_moment = (x.T @ x / len(x) + ridge for x in groups)
                whitening = torch.linalg.inv(torch.linalg.cholesky(gap_moment))
                eigenvectors = torch.linalg.eigh(whitening @ touching_moment @ whitening.T)[1]
                smallest = eigenvectors[:, :PROBE_COUNT]
                self.probes[:, move, : smallest.shape[1]] = whitening.T @ smallest

    def forward(self, previous: Tensor, current: Tensor, action: Tensor) -> Tensor:
        """Return [..., 2]: the log mean squared probe response, and whether `action` >= 0."""
        response = torch.cat([previous, current], -1) @ self.probes.flatten(1)
        response = response.unflatten(-1, (ACTION_COUNT, PROBE_COUNT))
        one_hot = action[..., None] == torch.arange(ACTION_COUNT, device=action.device)
        mismatch = (response.square().mean(-1) + 1e-2).log() + 1
        return torch.stack([(mismatch * one_hot).sum(-1), one_hot.any(-1).to(mismatch)], -1)


class Likelihood(nn.Module):
    """Encodes visits as `VisitStatistics`, and decodes their sum into a likelihood per cell."""

    def __init__(self, evidence_size: int) -> None:
        super().__init__()
        # The attribute names are stored `state_dict` keys.
        self.standardise = Standardise(evidence_size)
        self.continuity = Continuity(evidence_size)
        self.hidden = nn.Sequential(nn.Linear(evidence_size, HIDDEN_SIZE), nn.ReLU())
        self.vote = nn.Linear(HIDDEN_SIZE + evidence_size, WINDOW_SIDE**2 * VOTE_SIZE)
        self.note = nn.Linear(HIDDEN_SIZE, SUMMARY_SIZE // 2)  # summary features of the evidence
        self.note_move = nn.Sequential(nn.Linear(2, SUMMARY_SIZE // 4), nn.Tanh())  # of continuity
        self.judge = nn.Sequential(  # summary -> the vote decoder's parameters, and q
            nn.Linear(SUMMARY_SIZE + 1, HIDDEN_SIZE),
            nn.ReLU(),
            nn.Linear(HIDDEN_SIZE, VOTE_SIZE + DECODER_SIZE + 1),
        )
        self.reader = nn.Linear(VOTE_SIZE, DECODER_SIZE, bias=False)  # decoder's hidden layer
        self.verdict = nn.Linear(DECODER_SIZE, 1, bias=False)  # decoder's output layer

    def encode_visit(
        self, previous: Tensor, current: Tensor, action: Tensor, cell: Tensor, size: int
    ) -> VisitStatistics:
        """Return the contribution of one visit.

        Args:
            previous: [..., E], the evidence before `action`.
            current: [..., E], the evidence at `cell`.
            action: [...], the action that led to `cell`; -1 at the start.
            cell: [...], the visited cell.
            size: The grid size K.
        """
        previous, current = self.standardise(previous), self.standardise(current)
        hidden = self.hidden(current)
        votes = self.vote(torch.cat([hidden, current], -1))
        votes = votes.unflatten(-1, (WINDOW_SIDE**2, VOTE_SIZE))
        votes = nn.functional.pad(0.3 * votes, (0, 0, 0, 1))  # a zero vote outside the window
        index = _compute_window_indices(cell, size)[..., None].expand(*cell.shape, -1, VOTE_SIZE)
        features = self.note(hidden)
        squares = features[..., : SUMMARY_SIZE // 4].square()  # exposes the evidence's variance
        continuity = self.note_move(self.continuity(previous, current, action))
        count = torch.ones_like(features[..., :1])
        summary = torch.cat([features, squares, 3 * continuity, count], -1)
        return VisitStatistics(votes.gather(-2, index).float(), summary.float())

    def forward(self, statistics: VisitStatistics) -> tuple[Tensor, Tensor]:
        """Return the log likelihood [..., cells] and the logit [...] of q.

        q is the posterior that the goal would have if the next visit were adjacent to it.
        """
        votes, summary = statistics
        count = summary[..., -1:]
        parameters = self.judge(torch.cat([summary[..., :-1] / count, 1 / count], -1))
        weight, bias, q_logit = parameters[..., None, :].split([VOTE_SIZE, DECODER_SIZE, 1], -1)
        linear = (votes * (0.3 + 0.3 * weight)).sum(-1)
        nonlinear = self.verdict((self.reader(votes) + bias).relu())[..., 0]
        return (linear + nonlinear).float(), q_logit[..., 0, 0].float()


def _compute_window_indices(cell: Tensor, size: int) -> Tensor:
    """Return [..., cells]: each cell's index in the window around `cell`, or the padding index."""
    cells = torch.arange(size * size, device=cell.device)
    row = cells // size - (cell // size)[..., None] + VOTE_RADIUS
    column = cells % size - (cell % size)[..., None] + VOTE_RADIUS
    inside = (row >= 0) & (row < WINDOW_SIDE) & (column >= 0) & (column < WINDOW_SIDE)
    return (row * WINDOW_SIDE + column).masked_fill(~inside, WINDOW_SIDE**2)
