"""The actor and the critic."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from torch import Tensor, nn

MASKED_LOGIT = -1e8  # finite, so that 0 * log 0 is 0


def _create_linear(in_features: int, out_features: int, gain: float) -> nn.Linear:
    layer = nn.Linear(in_features, out_features)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def create_mlp(widths: Sequence[int]) -> nn.Sequential:
    """Return tanh layers from `widths[0]` to `widths[-1]`, with orthogonal initialisation."""
    pairs = ((_create_linear(*sizes, math.sqrt(2)), nn.Tanh()) for sizes in pairwise(widths))
    return nn.Sequential(*(layer for pair in pairs for layer in pair))


type TrunkFactory = Callable[[int, Sequence[int]], nn.Module]  # state size, hidden widths


def create_mlp_trunk(state_size: int, hidden: Sequence[int]) -> nn.Module:
    """The default `TrunkFactory`."""
    return create_mlp([state_size, *hidden])


class ActorCritic(nn.Module):
    """Two tanh networks, with the `state_dict` keys and the initialisation of SB3's `MlpPolicy`.

    Args:
        state_size: The width W of the input.
        hidden: The widths of the hidden layers.
        action_count: The number of logits.
        create_trunk: Builds the hidden layers of each network.
    """

    def __init__(
        self, state_size: int, hidden: Sequence[int], action_count: int, create_trunk: TrunkFactory
    ) -> None:
        super().__init__()
        widths = [state_size, *hidden]
        self.mlp_extractor = nn.ModuleDict(
            {
                "policy_net": create_trunk(state_size, hidden),
                "value_net": create_trunk(state_size, hidden),
            }
        )
        self.action_net = _create_linear(widths[-1], action_count, 0.01)
        self.value_net = _create_linear(widths[-1], 1, 1.0)

    def compute_logits(self, state: Tensor) -> Tensor:
        """Map states [N, W] to logits [N, actions]."""
        return self.action_net(self.mlp_extractor["policy_net"](state))

    def compute_log_policy(self, state: Tensor, is_illegal: Tensor) -> Tensor:
        """Return log pi [N, actions] over the legal actions."""
        return self.compute_logits(state).masked_fill(is_illegal, MASKED_LOGIT).log_softmax(-1)

    def compute_value(self, state: Tensor) -> Tensor:
        """Map states [..., W] to values [...]."""
        return self.value_net(self.mlp_extractor["value_net"](state)).squeeze(-1)
