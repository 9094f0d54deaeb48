"""Training and evaluation on generated files in the layouts of the retrieval benchmarks."""

import pytest

import tiny
from agl_encoders.piis.settings import PiisSettings
from agl_encoders.unigeo.training import adaptation
from agl_env import store
from agl_env.errors import AGLError
from agl_experiments.retrieval import piis, unigeo
from retrieval_layouts import write_geotext1652, write_university1652


def test_piis_trains_for_epochs_on_university1652(tmp_path):
    data, backbone = (
        write_university1652(tmp_path / "data"),
        tiny.write_timm_model(tmp_path / "timm"),
    )
    settings = PiisSettings(data=str(data), backbone=backbone, size=32, batch=5, epochs=3)
    directory = piis.train(settings, tmp_path / "piis")
    assert store.read_json(directory / "training.json")["curves"]["piis"][-1]["step"] == 3 * 20 / 5
    rows = piis.evaluate(directory, out=tmp_path / "eval", frozen=False)
    assert [(r["queries"], r["gallery"], r["recall@10"]) for r in rows] == [(6, 5, 1), (3, 10, 1)]


def test_unigeo_trains_on_geotext1652_and_university1652(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(adaptation, "ADAPTER_SCHEDULE", tiny.TWO_STEPS)
    root = write_geotext1652(tmp_path / "data")
    settings = tiny.build_unigeo_settings(tmp_path).model_copy(
        update={"data": f"geotext1652={root}"}
    )
    with pytest.raises(AGLError, match=r"give --generate\.data"):
        unigeo.train(settings, tmp_path / "model")
    generation = settings.generate.model_copy(update={"data": f"university1652={root}"})
    directory = unigeo.train(
        settings.model_copy(update={"generate": generation}), tmp_path / "model"
    )
    assert "20 of 20 drone images of university1652 have no pose" in caplog.text
    inception = tiny.write_timm_model(tmp_path / "timm")
    rows = unigeo.evaluate(directory, out=tmp_path / "eval", inception=inception)
    assert (rows[1]["method"], rows[1]["gallery"], rows[1]["recall@10"]) == ("unigeo", 6, 1)
    assert rows[-1]["data"] == "university1652" and not any("heading_error" in row for row in rows)
