"""Resumable downloads of the benchmarks that need no login."""

import io
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from agl_env.data.io.files import INCOMPLETE_MARKER_PREFIX, detect_image_format
from agl_env.errors import AGLError
from agl_env.utils.progress import track_progress

MASA_URL = "https://www.cs.toronto.edu/~vmnih/data"
# Benchmark -> its Hugging Face dataset, and patterns of the files that its loader reads.
HUB_REPOSITORIES = {
    "mmgag": ("MVRL/MM-GAG", ("*.csv", "*ground_images_jpg/*", "*/stitched_image.*")),
    "swissview100": ("EPFL-ECEO/SwissView", ("*SwissView100*",)),
    "swissview-monuments": ("EPFL-ECEO/SwissView", ("*SwissViewMonuments*",)),
}
TIMEOUT_SECONDS = 60
CONNECTION_COUNT = 4

type DownloadJob = Callable[[], object]


def download_dataset(name: str, root: Path, mirror: str | None = None) -> None:
    """Download the files of a benchmark that are not in `root` yet.

    A file appears only when it is complete. Until every file has, a marker file makes loaders
    reject `root`.

    Args:
        name: "masa" or a key of `HUB_REPOSITORIES`.
        root: The output directory.
        mirror: An HTTP(S) URL that replaces `MASA_URL` or the Hugging Face endpoint.

    Raises:
        AGLError: If `mirror` is not a URL, another process is downloading to `root`, or a
            download fails.
    """
    if mirror and not re.match("https?://", mirror):
        raise AGLError(f"mirror must start with https:// or http://, got {mirror!r}")
    marker = root / f"{INCOMPLETE_MARKER_PREFIX}{name}"
    try:
        if name == "masa":
            jobs = _list_masa_jobs(root, mirror or MASA_URL)
        else:
            jobs = _list_hub_jobs(name, root, mirror)
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / ".agl-fetch.lock", blocking=False):
            marker.touch()
            _run_jobs(jobs, f"Fetching {name}")
            marker.unlink()
    except Timeout as error:
        raise AGLError(f"another agl data fetch is writing to {root}; wait for it") from error
    except AGLError:
        raise
    except Exception as error:  # the two clients' exceptions share no narrower base class
        reason = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        raise AGLError(f"fetching {name} failed ({reason}); run it again to resume") from error


def _run_jobs(jobs: list[DownloadJob], description: str) -> None:
    pool = ThreadPoolExecutor(CONNECTION_COUNT)
    try:
        for future in track_progress([pool.submit(job) for job in jobs], description):
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)


def _list_masa_jobs(root: Path, base_url: str) -> list[DownloadJob]:
    import pooch

    pooch.get_logger().setLevel("WARNING")  # it logs a line per file, over the progress bar
    download_url = pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS, chunk_size=1 << 16)
    paths = []
    for split in ("train", "valid", "test"):
        directory = f"mass_buildings/{split}/sat"
        index_url, index_page = f"{base_url.rstrip('/')}/{directory}/index.html", io.BytesIO()
        download_url(index_url, index_page, None)
        names = sorted(set(re.findall(rb"\d{8}_15\.tiff", index_page.getvalue())))
        if not names:
            raise AGLError(f"{index_url} lists no images; retry later, or pass --mirror")
        paths += [f"{directory}/{name.decode()}" for name in names]

    def download_tiff(url: str, temporary_path: str, registry: pooch.Pooch) -> None:
        Path(temporary_path).unlink()  # created with mode 0600; recreating it applies the umask
        try:
            download_url(url, temporary_path, registry)
        except OSError as error:
            raise OSError(f"{url}: {error}") from error
        # MASA publishes no checksums, and a proxy may answer with its login page.
        if detect_image_format(Path(temporary_path)) != "tiff":
            raise OSError(f"{url} did not return a TIFF")

    for parent in {(root / path).parent for path in paths}:
        parent.mkdir(parents=True, exist_ok=True)  # pooch's own mkdir is not thread-safe
    registry = pooch.Pooch(root, f"{base_url.rstrip('/')}/", dict.fromkeys(paths))
    return [partial(registry.fetch, path, downloader=download_tiff) for path in paths]


def _list_hub_jobs(name: str, root: Path, mirror: str | None) -> list[DownloadJob]:
    from huggingface_hub import HfApi

    repository, patterns = HUB_REPOSITORIES[name]
    api = HfApi(endpoint=mirror and mirror.rstrip("/"), token=False if mirror else None)
    # Not snapshot_download, which reports a partial directory as complete when offline.
    download_file = partial(api.hf_hub_download, repository, repo_type="dataset", local_dir=root)
    return [
        partial(download_file, path)
        for path in api.list_repo_files(repository, repo_type="dataset")
        if any(fnmatch(path, pattern) for pattern in patterns)
    ]
