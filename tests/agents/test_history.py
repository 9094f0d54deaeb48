import numpy as np
import pytest
import torch

import toys
from agl_agents import SequenceModel
from agl_agents.common.layers import PositionCode
from agl_agents.common.trajectories import count_trajectory_draws, sample_trajectories
from agl_agents.history import model as history_model
from agl_agents.history.model import HistoryCache, HistoryEncoder
from agl_agents.history.pretraining import compute_dynamics_losses, pretrain_encoders
from agl_agents.settings import AgentSettings, PretrainSettings
from agl_env.core.grid import get_grid
from agl_env.training.devices import benefits_from_bf16, has_fast_bf16
from agl_env.training.stage import TrainingStage

SIZES = {"patch": 3, "cue": 3}
TINY = {"layers": 2, "width": 32, "heads": 4, "mlp": 64}


class CumulativeMean(SequenceModel):
    def __init__(self, settings, gain: float = 1.0):
        super().__init__()
        self.linear, self.gain = torch.nn.Linear(settings.width, settings.width), gain

    def forward(self, x):
        return self.gain * self.linear(x).cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]


def test_a_sequence_model_takes_its_options():
    options = {"cumulativemean": {"gain": 3.0}}
    settings = AgentSettings(history={"model": f"{__name__}:CumulativeMean"}, options=options)
    assert HistoryEncoder(settings, SIZES).transformer.gain == 3


@pytest.fixture(params=["transformer", "gru", f"{__name__}:CumulativeMean"])
def history(request):
    torch.manual_seed(0)
    return HistoryEncoder(
        AgentSettings(history=TINY | {"model": request.param}), SIZES
    ).requires_grad_(False)


def draw_trajectories(simulator, count):
    uniform = np.random.default_rng(0).random((count, count_trajectory_draws(simulator)))
    return sample_trajectories(simulator, torch.as_tensor(uniform))


def create_batch(budget=10):
    return draw_trajectories(toys.make_simulator(3, 9, budget=budget, device=toys.CPU), 6)


def get_observations(batch, t, rows=slice(None)):
    return {name: value[rows, t] for name, value in batch.observations.items()}


def encode_uncached(history, batch):
    features = history.encode_features(batch.observations)
    actions = torch.nn.functional.pad(batch.actions, (0, 1))
    states, action_states = history(batch.observations["cue"][:, 0], features, actions)
    return states, (history.predict_next(action_states[:, :-1]) - features[:, 1:]).square().mean(-1)


@pytest.mark.parametrize("budget", [1, 10, 70])
def test_cached_equals_uncached_at_any_budget(history, budget):
    """The error returned with a move is that move's own, not the one before."""
    batch = create_batch(budget)
    states, errors = encode_uncached(history, batch)
    encoder = HistoryCache(history, 6, budget)
    torch.testing.assert_close(encoder.start_episodes(get_observations(batch, 0)), states[:, 0])
    for t in range(budget):
        state, error = encoder.advance_episodes(batch.actions[:, t], get_observations(batch, t + 1))
        torch.testing.assert_close(state, states[:, t + 1], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(error, errors[:, t], atol=1e-4, rtol=1e-4)


def test_no_history_survives_a_reset(history):
    batch, rows = create_batch(), torch.tensor([1, 4])
    states, _ = encode_uncached(history, batch)
    encoder = HistoryCache(history, 6, 10)
    encoder.start_episodes(get_observations(batch, 0))
    for t in range(4):
        encoder.advance_episodes(batch.actions[:, t], get_observations(batch, t + 1))
    encoder.prepare_starts(get_observations(batch, 0, rows))
    encoder.restart_episodes(
        torch.tensor([0, 1, 0, 0, 1, 0]).bool(), torch.tensor([1, 0, 0, 0, 1, 0])
    )
    t = torch.tensor([4, 0, 4, 4, 0, 4])
    all_rows = torch.arange(6)
    state, _ = encoder.advance_episodes(
        batch.actions[all_rows, t], get_observations(batch, t + 1, all_rows)
    )
    torch.testing.assert_close(state, states[all_rows, t + 1], atol=1e-4, rtol=1e-4)


def test_no_token_sees_a_later_one(history):
    tokens = torch.randn(2, 12, 32)
    before = history.transformer(tokens)
    for t in range(12):
        changed = tokens.clone()
        changed[:, t] = torch.randn(2, 32)
        differs = (history.transformer(changed) - before).abs().amax((0, 2)) > 0
        assert differs.tolist() == [False] * t + [True] * (12 - t)


def test_the_bf16_copy_stays_close_and_leaves_the_weights(history, monkeypatch):
    monkeypatch.setattr(history_model, "benefits_from_bf16", lambda model, device: True)
    batch, encoder = create_batch(), HistoryCache(history.get_inference_model(), 6, 10)
    encoder.start_episodes(get_observations(batch, 0))
    state, _ = encoder.advance_episodes(batch.actions[:, 0], get_observations(batch, 1))
    assert (encoder.history.embed_cue.weight.dtype, history.embed_cue.weight.dtype) == (
        torch.bfloat16,
        torch.float32,
    )
    torch.testing.assert_close(state, encode_uncached(history, batch)[0][:, 1], atol=0.1, rtol=0)


def test_a_cpu_keeps_a_small_model_in_float32(history, monkeypatch):
    monkeypatch.setattr("agl_env.training.devices.has_fast_bf16", lambda device: True)
    assert history.get_inference_model() is history
    assert benefits_from_bf16(history, torch.device("cuda"))
    assert benefits_from_bf16(torch.nn.Linear(128, 512), torch.device("cpu"))


def test_bf16_follows_the_gpu_that_was_requested(monkeypatch):
    capabilities = [(7, 5), (8, 6)]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: capabilities[gpu.index])
    assert [has_fast_bf16(torch.device("cuda", index)) for index in (0, 1)] == [False, True]


@pytest.mark.parametrize("size", [2, 5, 25])
def test_no_two_cells_share_a_position_code(size):
    code = PositionCode(5)(torch.tensor(get_grid(size).position))
    assert torch.pdist(code).min() > 0.4


def test_a_larger_grid_interpolates_the_trained_codes():
    trained, finer = (PositionCode(5)(torch.tensor(get_grid(k).position)) for k in (5, 9))
    torch.testing.assert_close(finer[[0, 2, 80]], trained[[0, 1, 24]])
    torch.testing.assert_close(finer[10], trained[[0, 1, 5, 6]].mean(0))


def test_the_paper_size_has_the_published_parameter_count():
    with torch.device("meta"):
        paper = HistoryEncoder(
            AgentSettings(history={"layers": 12, "width": 1152, "heads": 12, "mlp": 4608}),
            {"patch": 512, "cue": 512},
        )
    assert round(sum(p.numel() for p in paper.parameters()) / 1e6) == 164


def test_pretraining_learns_both_targets():
    """The toy features reveal the goal's cell, and the next patch follows from the move."""
    simulator = toys.make_simulator(3, protocol="train", device=toys.CPU)
    torch.manual_seed(0)
    history, batch = (
        HistoryEncoder(AgentSettings(history=TINY), SIZES),
        draw_trajectories(simulator, 256),
    )
    pretrain_encoders(
        [history],
        [simulator],
        simulator,
        PretrainSettings(steps=250, batch=32, lr=1e-2),
        [TrainingStage()],
    )
    losses = compute_dynamics_losses(history, simulator, batch, PretrainSettings())
    assert losses["action_loss"] < 0.2  # 0.69 for no knowledge, about 0.5 for the cell alone
    assert losses["feature_loss"] < 0.4  # 1 for the mean
