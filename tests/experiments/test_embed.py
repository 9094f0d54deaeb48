import pytest

from agl_encoders.texture import Texture
from agl_experiments.cli.main import main
from agl_experiments.evaluate import evaluate
from sweep_toys import write_dataset


def test_embedded_scenes_are_not_encoded_again(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("AGL_CACHE", str(tmp_path / "cache"))
    data = write_dataset(tmp_path / "data")
    assert main(["embed", "--data", data, "--grid", "3"]) == 0
    assert capsys.readouterr().out.startswith("54 patches are cached")
    monkeypatch.setattr(Texture, "encode", lambda *_: pytest.fail("it was encoded again"))
    assert evaluate("oracle", data=data, split="all", grid=3)[0]["scenes"] == 6
