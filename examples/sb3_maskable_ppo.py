"""Train stock MaskablePPO on the pretrained matcher's evidence, and score it on held-out scenes."""

import gymnasium as gym
import tyro
from sb3_contrib import MaskablePPO

from agl_env.wrappers import SearchFeatures
from agl_experiments import evaluate_agent


def main(data: str = "synthetic", steps: int = 60_000, split: str = "test") -> None:
    env = SearchFeatures(gym.make("AGL/Raster-v0", dataset=data, matcher="pretrained"))
    settings = {"learning_rate": 2e-3, "batch_size": 256, "n_epochs": 5, "gamma": 0.9}
    model = MaskablePPO("MlpPolicy", env, seed=0, device="cpu", **settings).learn(steps)
    (row,) = evaluate_agent(model, env, split=split, training_env=env)
    print(f"SR {row['sr']:.3f}, blind optimum {row['blind_sr']:.3f}")


if __name__ == "__main__":
    tyro.cli(main)
