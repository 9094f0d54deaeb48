"""Files appear atomically, so a kill leaves a directory as it was just before some rename.

This test copies the directory before each rename of one run, and resumes from every copy.
"""

import shutil
from pathlib import Path

import pytest

from agl_env.data.synthetic import Synthetic
from agl_experiments.run import run
from sweep_toys import make_config, read_outputs

SHORT_TRAINING = {
    "pretrain": {"steps": 2},
    "ppo": {"steps": 128, "rounds": 2},
    "belief": {"steps": 2, "batch": 8},
}
WITH_MATCHER = {"encoder": "texture", "data": "test_resume:SmallSynthetic", "matcher_steps": 2}


class SmallSynthetic(Synthetic):
    def __init__(self):
        super().__init__(train=3, val=2, test=2)


@pytest.mark.parametrize(
    "settings",
    [{"agent": name} for name in ("dyncur", "ppo", "dit", "airloc")]
    + [{"agent": "belief", **WITH_MATCHER}],
    ids=lambda settings: settings["agent"],
)
def test_a_run_killed_at_any_point_ends_as_an_uninterrupted_one(tmp_path, monkeypatch, settings):
    config, reference, snapshots = make_config(**SHORT_TRAINING, **settings), tmp_path / "full", []
    rename = Path.replace

    def copy_then_rename(source, target):
        if target.is_relative_to(reference):
            snapshot = tmp_path / f"{len(snapshots)}-{target.name}"
            snapshots.append(shutil.copytree(reference, snapshot))
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", copy_then_rename)
        run(config, reference, report=False)
    assert any("checkpoint" in snapshot.name for snapshot in snapshots)
    for snapshot in snapshots:
        run(config, snapshot, report=False)
        assert read_outputs(snapshot) == read_outputs(reference), snapshot.name
        assert (snapshot / "training.json").read_text() == (reference / "training.json").read_text()
        assert not list(snapshot.glob(".*.partial*"))
