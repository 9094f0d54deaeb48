import pytest

from agl_env.errors import AGLError
from agl_experiments.config import Config
from agl_experiments.sweep.spec import SweepSpec

DEPTH = 20_000


@pytest.mark.parametrize("load", [Config.load, SweepSpec.load])
@pytest.mark.parametrize(
    "text",
    [
        "data = " + "[" * DEPTH + "]" * DEPTH,
        "base = " + "{a = " * DEPTH + "1" + "}" * DEPTH,
        "[base" + ".a" * DEPTH + "]",
        "base" + ".a" * 900 + " = 1",
        '[base]\n"' + "a." * DEPTH + 'a" = 1',
    ],
    ids=["arrays", "inline tables", "header", "dotted key", "quoted key"],
)
def test_deeply_nested_toml_is_rejected(tmp_path, load, text):
    (tmp_path / "deep.toml").write_text(text)
    with pytest.raises(AGLError, match="more than 16 levels deep"):
        load(tmp_path / "deep.toml")


def test_an_empty_config_file_is_rejected(tmp_path):
    (tmp_path / "empty.toml").touch()
    with pytest.raises(AGLError, match="is empty"):
        Config.load(tmp_path / "empty.toml")


def test_an_oversized_toml_file_is_rejected_unread(tmp_path):
    (tmp_path / "large.toml").write_text("#" * (2 << 20))
    with pytest.raises(AGLError, match="has 2,097,152 bytes"):
        Config.load(tmp_path / "large.toml")
