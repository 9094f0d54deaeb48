import pytest

import layouts
from agl_env.data.datasets.catalog import get_data_directory, make_spec_absolute, open_dataset
from agl_env.errors import AGLError
from layouts import get_scene_ids


def test_every_spec_form_resolves_to_an_equivalent_absolute_spec(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = layouts.write_image_directory(tmp_path / "a=b", 3)
    masa_root = layouts.write_masa_release(get_data_directory() / "masa")
    survey_root = layouts.write_image_directory(get_data_directory() / "survey", 2)
    class_spec = f"agl_env.data.datasets.masa:Masa={masa_root}"
    for spec, name, scene_count, absolute_spec in (
        ("a=b", "a=b", 3, f"{root}"),
        ("a=b/1.png", "1", 1, f"{root}/1.png"),
        ("folder=a=b/", "a=b", 3, f"folder={root}"),
        ("survey", "survey", 2, f"{survey_root}"),
        ("masa", "masa", 4, f"masa={masa_root}"),
        (class_spec, "masa", 4, class_spec),
        ("synthetic", "synthetic", 250, "synthetic"),
    ):
        dataset = open_dataset(spec)
        assert (dataset.name, len(get_scene_ids(dataset))) == (name, scene_count)
        assert make_spec_absolute(spec) == absolute_spec
        assert get_scene_ids(open_dataset(absolute_spec)) == get_scene_ids(dataset)


def test_dataset_object_is_returned_unchanged():
    dataset = open_dataset("synthetic")
    assert open_dataset(dataset) is dataset


def test_benchmark_warns_about_options_that_it_ignores(tmp_path, caplog):
    dataset = open_dataset(layouts.write_masa_release(tmp_path), scene_size=20, bands=[1])
    assert len(get_scene_ids(dataset)) == 4
    assert "masa ignores scene_size" in caplog.text
    assert "masa ignores bands" in caplog.text


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("xbd-disater=.", "did you mean 'xbd-disaster'"),
        ("mmgag", "agl data fetch --data mmgag"),
        ("no/such.tif", "no such file or directory: 'no/such.tif'"),
        ("masa=", "no such file or directory: ''"),
        ("folder", "needs a path"),
        ("synthetic=.", "takes no path"),
        (".", "contains no images"),
        ("xbd-pre=.", "contains no xBD images"),
        ("nowhere:Data", "cannot .* dataset"),
    ],
)
def test_invalid_spec_error_names_the_cause(tmp_path, monkeypatch, spec, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(AGLError, match=message):
        get_scene_ids(open_dataset(spec))
