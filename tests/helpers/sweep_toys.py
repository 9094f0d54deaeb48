"""Settings whose runs take a fraction of a second, and plugins that fail on request."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

from agl_agents.dyncur import DynCur
from agl_env import store
from agl_experiments.config import Config, merge_tables

BASE = {
    "data": "toys:LabelledDataset",
    "encoder": "toys:ColourEncoder",
    "device": "cpu",
    "grid": 3,
    "budget": 4,
    "protocol": "2-4",
    "views": 1,
    "history": {"layers": 1, "width": 8, "heads": 2, "mlp": 8},
    "pretrain": {"steps": 3, "batch": 8},
    "ppo": {"steps": 192, "envs": 16, "rollout": 4, "minibatch": 32, "rounds": 3, "hidden": [8]},
}
SWEEP = {"seeds": 2, "base": BASE, "grid": {"reward.beta": [0.0, 0.5]}}
# One batch of two trials, of which the second kills its worker.
FATAL_SWEEP = {
    "seeds": 1,
    "base": BASE | {"agent": "sweep_toys:FatalAgent"},
    "variants": {"healthy": {"reward.beta": 0.5}, "fatal": {"reward.beta": 9.0}},
}


class FatalAgent(DynCur):
    """Kills its process if a trial of the batch has `reward.beta` 9."""

    @classmethod
    def get_batch_key(cls, settings):
        return "fatal"

    @classmethod
    def fit_batch(cls, agents, trainings):
        if any(agent.settings.reward.beta == 9 for agent in agents):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().fit_batch(agents, trainings)


def make_config(**overrides):
    return Config.load(**merge_tables(BASE, overrides))


def write_images(directory, names, seed=0, size=40):
    """Write square noise images, and return their directory as a string."""
    directory.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    for name in names:
        pixels = rng.integers(256, size=(size, size, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(directory / name)
    return str(directory)


def write_dataset(directory, splits=("train", "val", "test"), size=40):
    """Write two images to each split, and return the dataset's directory as a string."""
    for seed, split in enumerate(splits):
        write_images(directory / split, [f"{split}-1.png", f"{split}-2.png"], seed, size)
    return str(directory)


def raise_error(transition):
    raise RuntimeError("the reward term failed")


def kill_process(transition):
    os.kill(os.getpid(), signal.SIGKILL)


def signal_timeout(transition):
    os.kill(os.getpid(), signal.SIGUSR2)  # the warning signal that submitit requests from Slurm


def check_stdin_is_null(transition):
    assert os.path.samestat(os.fstat(0), Path(os.devnull).stat())
    return 0.0 * transition.after.distance


def wait_at_gate(transition):
    """A reward of 0. While the file $SWEEP_GATE exists, it records its PID beside it and blocks."""
    gate = Path(os.environ["SWEEP_GATE"])
    if gate.exists():
        gate.with_name(f"pid-{os.getpid()}").touch()
    while gate.exists():
        time.sleep(0.05)
    return 0.0 * transition.after.distance


def read_outputs(directory):
    """Return the rows of a run or a sweep, and the bytes of all its weights and routes."""
    paths = Path(directory).rglob("[!.]*.safetensors")
    arrays = {
        (path.relative_to(directory).as_posix(), name): array.tobytes()
        for path in paths
        if "shared" not in path.parts
        for name, array in store.read_arrays(path)[0].items()
    }
    return json.loads((Path(directory) / "results.json").read_text()), arrays


def start_agl(*arguments, **options):
    """Start the command in a subprocess that can import the test helpers."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "agl_experiments", *map(str, arguments)]
    return subprocess.Popen(command, env=environment, **options)


def wait_until(condition, timeout_seconds=300):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
