import pytest


@pytest.fixture(autouse=True)
def isolated_directories(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("AGL_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("AGL_DATA", str(tmp_path_factory.mktemp("downloads")))
