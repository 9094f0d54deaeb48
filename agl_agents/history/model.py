"""The history encoder over the token sequence: cue, v0, a0, v1, a1, ..."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Self

import torch
from torch import Tensor, nn

from agl_agents.agent import Observations
from agl_agents.common.layers import POSITION_CODE_SIZE, PositionCode, Standardise
from agl_agents.common.task_context import CONTEXT_KEY, CONTEXT_SIZE
from agl_agents.history.sequence_model import SequenceModel
from agl_agents.settings import AgentSettings, list_setting_keys
from agl_env import plugins
from agl_env.errors import AGLError
from agl_env.rewards import get_plugin_name
from agl_env.training.devices import benefits_from_bf16

PREFIX_LENGTH = 2  # the cue and the first observation
GOAL_RADIUS = 4  # larger offsets of the goal are clipped, so K is arbitrary
BUILT_IN_MODELS = ("transformer", "gru")  # these can be stacked and captured


def list_history_settings(settings: AgentSettings) -> frozenset[str]:
    """Return the dotted keys that a history encoder and its pretraining read."""
    unused = {"history.heads", "history.mlp"} if settings.history.model == "gru" else set()
    return list_setting_keys("grid", "stop_action", "options", "history", "pretrain") - unused


def build_sequence_model(settings: AgentSettings) -> SequenceModel:
    """Build the plugin that `history.model` names, with its `options`."""
    spec = settings.history.model
    options = settings.options.get(get_plugin_name(spec), {})
    model = plugins.build_plugin("sequence_model", spec, settings.history, **options)
    if not isinstance(model, SequenceModel):
        raise AGLError(f"history.model {spec!r} must subclass agl_agents.SequenceModel")
    return model


class HistoryEncoder(nn.Module):
    """Embeds observations and actions, and predicts the best actions and the next feature.

    Args:
        settings: Its `history` table gives the sequence model, and what the tokens carry.
        sizes: The width of each observation.
    """

    def __init__(self, settings: AgentSettings, sizes: Mapping[str, int]) -> None:
        super().__init__()
        self.input_key = "match" if settings.history.inputs == "match" else "patch"
        self.width, size = settings.history.width, sizes[self.input_key]
        self.uses_context = settings.has_task_variants
        self.code_size = POSITION_CODE_SIZE + self.uses_context * CONTEXT_SIZE
        # The attribute names of the layers are stored keys.
        self.seen, self.cue = Standardise(size), Standardise(sizes["cue"])
        self.position = PositionCode(settings.grid)
        self.embed_seen = nn.Linear(size, self.width)
        self.embed_cell = nn.Linear(self.code_size, self.width, bias=False)
        self.embed_cue = nn.Linear(sizes["cue"], self.width)
        self.embed_action = nn.Embedding(settings.action_count, self.width)
        self.transformer = build_sequence_model(settings)  # of any class
        self.predict_actions = nn.Linear(self.width, settings.action_count)
        self.predict_next = nn.Linear(self.width, size + self.code_size)
        if settings.pretrain.goal_weight:
            self.predict_goal = nn.Linear(self.width, (2 * GOAL_RADIUS + 1) ** 2)

    def fit_scales(self, sample: Observations) -> None:
        """Fit the standardisation of the inputs."""
        self.seen.fit(sample[self.input_key])
        self.cue.fit(sample["cue"])

    def encode_features(self, observations: Observations) -> Tensor:
        """Return the position-coded feature, v tilde [..., size + code_size]."""
        features = self.seen(observations[self.input_key])
        context = [observations[CONTEXT_KEY]] if self.uses_context else []
        return torch.cat([features, self.position(observations["position"]), *context], -1)

    def embed_features(self, features: Tensor) -> Tensor:
        """Map the result of `encode_features` to tokens [..., W]."""
        features = features.to(self.embed_seen.weight.dtype)
        content, code = features[..., : -self.code_size], features[..., -self.code_size :]
        return self.embed_seen(content) + self.embed_cell(code)

    def embed_cue_features(self, cue: Tensor) -> Tensor:
        """Map cues [N, D] to tokens [N, W]."""
        # Evidence already depends on the cue, whose raw features would only be memorised.
        cue = torch.zeros_like(cue) if self.input_key == "match" else self.cue(cue)
        return self.embed_cue(cue.to(self.embed_cue.weight.dtype))

    def embed_trajectories(self, cue: Tensor, features: Tensor, actions: Tensor) -> Tensor:
        """Map cue [N, D], features [N, t, .] and actions [N, t] to tokens [N, 1 + 2t, W]."""
        pairs = torch.stack([self.embed_features(features), self.embed_action(actions)], 2)
        return torch.cat([self.embed_cue_features(cue)[:, None], pairs.flatten(1, 2)], 1)

    def forward(self, cue: Tensor, features: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Return the states [N, t, W] at the observation tokens, and at the action tokens."""
        states = self.transformer(self.embed_trajectories(cue, features, actions))
        return states[:, 1::2], states[:, 2::2]

    def get_inference_model(self) -> Self:
        """Return a bf16 copy where that is faster, else this model."""
        if not benefits_from_bf16(self, self.seen.mean.device):
            return self
        converted = {id(p): nn.Parameter(p.detach().bfloat16(), False) for p in self.parameters()}
        return deepcopy(self, converted)


class HistoryCache:
    """The `RestartableEncoder` of a `HistoryEncoder`."""

    def __init__(self, history: HistoryEncoder, episode_count: int, budget: int) -> None:
        self.history = history
        self.cache = history.transformer.create_cache(
            episode_count, PREFIX_LENGTH + 2 * budget, history.width
        )

    def prepare_starts(self, observations: Observations) -> Tensor:
        model = self.history
        cue = model.embed_cue_features(observations["cue"])
        first = model.embed_features(model.encode_features(observations))
        states, self._prefixes = model.transformer.encode_prefix(torch.stack([cue, first], 1))
        return states[:, 1].float()

    def start_episodes(self, observations: Observations) -> Tensor:
        states = self.prepare_starts(observations)
        all_rows = states.new_ones(len(states), dtype=torch.bool)
        self.history.transformer.restart_episodes(self.cache, self._prefixes, all_rows)
        return states

    def restart_episodes(self, mask: Tensor, index: Tensor) -> None:
        self.history.transformer.restart_episodes(
            self.cache, self._prefixes.index_select(0, index), mask
        )

    def advance_episodes(self, action: Tensor, observations: Observations) -> tuple[Tensor, Tensor]:
        model = self.history
        features = model.encode_features(observations)
        tokens = torch.stack([model.embed_action(action), model.embed_features(features)], 1)
        states = model.transformer.append_tokens(tokens, self.cache)
        error = (model.predict_next(states[:, 0]) - features).square().mean(-1)
        return states[:, 1].float(), error
