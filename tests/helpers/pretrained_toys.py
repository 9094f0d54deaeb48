"""A stand-in for the shipped run: the same plugins, with a matcher whose weights are random."""

import torch

from agl_encoders.dense.matcher import DenseMatcher
from agl_env import store
from agl_env.training.weights import save_weights
from agl_experiments.config import Config
from agl_experiments.run import run
from sweep_toys import write_dataset


def train_dense_run(directory):
    """Train a belief agent for 2 steps in `directory`/run, on the images in `directory`/images."""
    torch.manual_seed(0)
    matcher = DenseMatcher()
    matcher.is_fitted.fill_(True)
    matcher.edges.cue.fill_(0)
    save_weights(matcher, directory / "matcher/matcher.safetensors")
    store.write_json(directory / "matcher/training.json", {"trained_on": []})
    config = Config.load(
        agent="belief",
        matcher=f"dense:{directory / 'matcher'}",
        data=write_dataset(directory / "images"),
        device="cpu",
        grid=3,
        budget=4,
        views=1,
        view_gaps=[],
        belief={"steps": 2, "batch": 4},
    )
    run(config, directory / "run", report=False)
    return directory / "run"
