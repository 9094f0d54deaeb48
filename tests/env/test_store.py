import numpy as np
import pytest
from safetensors.numpy import save_file

from agl_env import store
from agl_env.errors import AGLError


def test_newer_format_is_rejected(tmp_path):
    (tmp_path / "results.json").write_text('{"format": 2}')
    with pytest.raises(AGLError, match="format 2, newer than 1; upgrade"):
        store.read_json(tmp_path / "results.json")


@pytest.mark.parametrize("depth", [64, 3000, 1_000_000])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_deeply_nested_json_is_rejected(tmp_path, depth, opening, closing):
    path = tmp_path / "results.json"
    path.write_text(f'{{"format": 1, "rows": {opening * depth}0{closing * depth}}}')
    with pytest.raises(AGLError, match=r"results.json is damaged \(.*more than 64 levels"):
        store.read_json(path)


def test_json_at_the_nesting_limit_is_accepted():
    assert str(store.parse_json(text := "[" * 64 + "0" + "]" * 64)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_in_any_unicode_encoding(tmp_path, encoding):
    (tmp_path / "a.json").write_text('{"format": 1,\r\n"name": "Zürich"}', encoding)
    assert store.read_json(tmp_path / "a.json") == {"name": "Zürich"}


@pytest.mark.parametrize("metadata", ["[" * 1_000_000, "[]"], ids=["nested", "list"])
def test_invalid_array_metadata_is_rejected(tmp_path, metadata):
    path = tmp_path / "agent.safetensors"
    save_file({"a": np.ones(1)}, path, {"format": "1", "notes": metadata})
    with pytest.raises(AGLError, match="is damaged"):
        store.read_metadata(path)


def test_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "a.txt"
    store.write_text(path, "old")
    with pytest.raises(KeyboardInterrupt), store.write_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        raise KeyboardInterrupt
    assert [(each.name, each.read_text()) for each in tmp_path.iterdir()] == [("a.txt", "old")]
