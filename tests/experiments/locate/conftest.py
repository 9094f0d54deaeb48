import pytest

from agl_experiments.artifacts.agent_loading import load_agent
from agl_experiments.config import Config
from agl_experiments.run import run


def train_run(directory, **settings):
    config = Config.load(agent="belief", views=1, view_gaps=[], eval={"episodes": 8}, **settings)
    run(config, directory, report=False)
    return directory


@pytest.fixture(scope="session")
def dense_run(tmp_path_factory):
    return train_run(
        tmp_path_factory.mktemp("dense"),
        data=["locate_fixtures:NoiseDataset"],
        matcher="dense",
        matcher_steps=40,
        belief={"steps": 20, "batch": 32},
    )


@pytest.fixture(scope="session")
def text_run(tmp_path_factory):
    return train_run(
        tmp_path_factory.mktemp("text"),
        data=["locate_fixtures:ColourDataset"],
        cue="text",
        encoder="locate_fixtures:CaptionEncoder",
        matcher="cosine",
        stop_action=True,
        belief={"steps": 150, "batch": 64},
    )


@pytest.fixture(scope="session")
def dense_model(dense_run):
    return load_agent(dense_run, "cpu")
