"""`agl data fetch`, against a loopback server."""

import hashlib
import json
import socket
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from filelock import FileLock

import layouts
from agl_env.data.datasets.catalog import get_data_directory, open_dataset
from agl_env.data.io.files import INCOMPLETE_MARKER_PREFIX, iter_files
from agl_env.errors import AGLError
from agl_experiments.cli.data import fetch_datasets
from agl_experiments.cli.main import main

TEST_IMAGE = "22828930_15.tiff"


class DatasetRequestHandler(BaseHTTPRequestHandler):
    """Serves `server.root` both as MASA's site and as a Hugging Face dataset."""

    def do_GET(self):
        root, url_path = self.server.root, self.path.partition("?")[0]
        path = root / (url_path.partition("/resolve/main")[2] or url_path).lstrip("/")
        if url_path.startswith("/default"):
            return self.send_error(404)
        if "/tree/" in url_path:
            names = [str(p.relative_to(root)) for p in root.rglob("*") if p.is_file()]
            tree = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
            body = json.dumps(tree).encode()
        elif path.name == "index.html":
            links = (f'<a href="{p.name}">{p.name}</a>' for p in path.parent.iterdir())
            body = "".join(links).encode()
        elif path.is_file():
            body = path.read_bytes()
        else:
            return self.send_error(404)
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", "a" * 40)
        self.end_headers()
        if self.command == "GET":
            self.server.sent_names.append(path.name)
            self.wfile.write(body[: 1000 if path.name == self.server.truncated_name else None])

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    from huggingface_hub import constants

    server = ThreadingHTTPServer(("127.0.0.1", 0), DatasetRequestHandler)
    server.root, server.sent_names, server.truncated_name = tmp_path, [], None
    server.url = f"http://127.0.0.1:{server.server_port}"
    getaddrinfo = socket.getaddrinfo

    def resolve_only_test_server(host, port, *args, **kwargs):
        if (host, port) != server.server_address:
            pytest.fail(f"a download contacted {host} instead of the test server")
        return getaddrinfo(host, port, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_only_test_server)
    monkeypatch.setenv("no_proxy", "*")
    endpoint = f"{server.url}/default"  # the client's default endpoint, which always returns 404
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", constants.DEFAULT_ETAG_TIMEOUT)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def interrupted_server(server):
    """A server whose last MASA image was truncated during a first fetch."""
    layouts.write_masa_release(server.root)
    server.truncated_name = TEST_IMAGE
    with pytest.raises(AGLError, match=rf"{TEST_IMAGE}: .*run it again to resume$"):
        fetch_datasets("masa", server.url)
    server.truncated_name, server.sent_names = None, []
    return server


def test_interrupted_fetch_leaves_only_complete_files_and_is_not_loaded(interrupted_server):
    assert [path.suffix for path in iter_files(get_data_directory())] == [".tiff"] * 3
    with pytest.raises(AGLError, match="run agl data fetch --data masa"):
        open_dataset("masa")


def test_second_fetch_downloads_only_the_missing_file(interrupted_server):
    server = interrupted_server
    assert main(["data", "fetch", "--data", "masa", "--mirror", server.url]) == 0
    assert [name for name in server.sent_names if name != "index.html"] == [TEST_IMAGE]
    fetched, source = (open_dataset(spec).scenes("all", 5) for spec in ("masa", server.root))
    assert [s.search.digest() for s in fetched] == [s.search.digest() for s in source]


def test_fetched_files_have_default_permissions(server):
    layouts.write_masa_release(server.root)
    fetch_datasets("masa", server.url)
    expected = next(server.root.rglob(TEST_IMAGE)).stat().st_mode
    assert {path.stat().st_mode for path in iter_files(get_data_directory())} == {expected}


def test_concurrent_fetch_to_one_directory_is_rejected(server, tmp_path_factory):
    layouts.write_masa_release(server.root)
    output_directory = tmp_path_factory.mktemp("output")
    with (
        FileLock(output_directory / ".agl-fetch.lock"),
        pytest.raises(AGLError, match="another agl data fetch is writing"),
    ):
        fetch_datasets(f"masa={output_directory}", server.url)


def test_incomplete_download_is_not_read_as_an_image_directory(tmp_path):
    layouts.write_image_directory(tmp_path / "ground_images_jpg", 2)
    (tmp_path / f"{INCOMPLETE_MARKER_PREFIX}mmgag").touch()
    with pytest.raises(AGLError, match="run agl data fetch --data mmgag="):
        open_dataset(tmp_path)


def test_html_response_is_not_saved_as_an_image(server):
    layouts.write_masa_release(server.root)
    (server.root / "mass_buildings/test/sat" / TEST_IMAGE).write_text("<html>Log in")
    with pytest.raises(AGLError, match="did not return a TIFF"):
        fetch_datasets("masa", server.url)
    assert not list(get_data_directory().rglob(TEST_IMAGE))


def test_mmgag_is_fetched_without_its_individual_tiles(server):
    layouts.write_mmgag(server.root, 3)
    fetch_datasets("mmgag", server.url)
    assert layouts.get_scene_ids(open_dataset("mmgag")) == ["IMG_0", "IMG_1", "IMG_2"]
    assert not list(get_data_directory().rglob("sat_5_5.jpg"))


def test_second_hub_fetch_downloads_no_file(server):
    layouts.write_mmgag(server.root, 3)
    fetch_datasets("mmgag", server.url)
    server.sent_names = []
    fetch_datasets("mmgag", server.url)
    assert not [name for name in server.sent_names if "." in name]


def test_swissview_fetches_both_datasets_to_the_given_directory(server, tmp_path_factory, capsys):
    layouts.write_swissview(server.root, 1)
    fetch_datasets(f"swissview={tmp_path_factory.mktemp('output')}", server.url)
    output = capsys.readouterr().out
    assert "swissview100: 3 scenes" in output and "swissview-monuments: 25 scenes" in output


def test_xbd_prints_instructions_and_downloads_nothing(server, capsys):
    assert main(["data", "fetch", "--data", "xbd", "--mirror", server.url]) == 0
    assert "https://xview2.org/dataset" in capsys.readouterr().out
    assert not server.sent_names


def test_misspelled_benchmark_is_rejected_before_any_download(server, capsys):
    assert main(["data", "fetch", "--data", "masa", "mmgaag", "--mirror", server.url]) != 0
    assert "did you mean 'mmgag'" in capsys.readouterr().err
    assert not server.sent_names
