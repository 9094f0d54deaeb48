"""`agl locate`, `Navigator` and the dense matcher, with the pretrained model."""

import subprocess
import sys
import time
from itertools import count
from pathlib import Path
from statistics import median

import numpy as np
import torch
from PIL import Image

from agl_encoders.matchers.sift import SiftMatcher
from agl_env import store
from agl_env.core.feature_tables import load_scenes
from agl_env.data.datasets.catalog import open_dataset
from agl_env.data.perturbation import FIELD, render_layer
from agl_env.data.scene import extract_patches
from agl_env.data.synthetic import Synthetic
from agl_env.interfaces import Matcher
from agl_experiments.artifacts.agent_loading import load_agent
from agl_experiments.bench.case import Case, Setup, Work, create_counted_work
from agl_experiments.locate.navigator import DEFAULT_MODEL, Navigator
from agl_experiments.locate.result import RESULT_FILE

CELL_SIDE = 400  # pixels, in the generated orthophotos
LARGE_GRID, SMALL_GRID = 50, 16  # 20,000 px, and a tenth of that area
# A child's peak includes its parent's at the fork, so a small process starts the measured one.
MEASURE_PEAK_MEMORY = (
    "import resource, subprocess, sys; subprocess.check_output(sys.argv[1:]);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


def build_navigator_case(setup: Setup) -> Case:
    """Seconds per step of a whole search, `reset` included: a 4:3 cue of unknown width, absent."""
    scene, other = Synthetic(train=2).scenes("train", 5)
    patches = extract_patches(scene.search.read(), scene.shape)
    cue = np.asarray(Image.fromarray(other.search.read()).resize((640, 480)))
    navigator, durations = Navigator(DEFAULT_MODEL, 5, device=str(setup.device)), []

    def search() -> int:
        navigator.reset(cue, 0)
        start_time = time.perf_counter()
        for _ in navigator.follow_route(patches.__getitem__):
            durations.append(time.perf_counter() - start_time)
            start_time = time.perf_counter()
        return len(navigator.route)

    return Case("s", search, get_details=lambda: {"median_step_seconds": median(durations)})


def _write_orthophoto(directory: Path, size: int) -> list[str]:
    """Write a tiled GeoTIFF of `size` x `size` cells and a cue, and return `agl locate` on them."""
    import rasterio

    side, rng = size * CELL_SIDE, np.random.default_rng(0)
    layout = {"tiled": True, "compress": "jpeg", "photometric": "ycbcr"}
    transform = rasterio.Affine(0.25, 0, 500_000, 0, -0.25, 5_000_000)
    directory.mkdir()
    data, cue = directory / "orthophoto.tif", directory / "cue.jpg"
    shape = {"width": side, "height": side, "count": 3, "dtype": "uint8"}
    with rasterio.open(data, "w", **shape, **layout, crs="EPSG:32632", transform=transform) as file:
        for top in range(0, side, 1024):
            height = min(1024, side - top)
            noise = rng.integers(30, 220, (height // 16, side // 16, 3), np.uint8)
            band = Image.fromarray(noise).resize((side, height))
            file.write(np.asarray(band).transpose(2, 0, 1), window=((top, top + height), (0, side)))
            if top == 0:
                band.crop((0, 0, 1024, 1024)).rotate(30).crop((212, 287, 812, 737)).save(cue)
    command = [sys.executable, "-m", "agl_experiments", "locate", str(cue), "--data", str(data)]
    return [*command, "--model", DEFAULT_MODEL, "--grid", str(size)]


def build_cold_start_case(setup: Setup) -> Case:
    """The whole command in a new process, on a GeoTIFF of 2,000 px."""
    command, counter = _write_orthophoto(setup.scratch / "data", 5), count()
    command += ["--device", str(setup.device), "--out"]
    return Case(
        "s",
        create_counted_work(
            lambda: subprocess.check_output([*command, setup.scratch / str(next(counter))])
        ),
    )


def build_exhaustive_case(setup: Setup) -> Case:
    """A ratio of 1 or more means that the time is at most linear in the area."""
    details = {}

    def build_work(size: int) -> Work:
        directory = setup.scratch / str(size)
        command = _write_orthophoto(directory, size)
        command += ["--exhaustive", "--device", str(setup.device), "--out", str(directory / "out")]

        def search() -> int:
            peak = int(
                subprocess.check_output([sys.executable, "-c", MEASURE_PEAK_MEMORY, *command])
            )
            if size == LARGE_GRID:
                details["peak_megabytes"] = peak >> (20 if sys.platform == "darwin" else 10)
                details["found"] = store.read_json(directory / "out" / RESULT_FILE)["found"]
            return size**2

        return search

    ours, baseline = build_work(LARGE_GRID), build_work(SMALL_GRID)
    return Case("cells/s", ours, "a tenth of the area", baseline, details.copy, is_cold=True)


def build_pairs_case(setup: Setup) -> Case:
    """Every `field` cue of a scene of the config's data against every patch, once described."""
    sift = SiftMatcher()
    dense = load_agent(DEFAULT_MODEL, str(setup.device)).extractor.matcher
    assert dense is not None
    scene = load_scenes(open_dataset(setup.config.data[0]), "train", 5, "aerial")[0]
    layers = [render_layer(scene, name, FIELD)[:25] for name in ("aerial", "search")]
    indices = torch.cartesian_prod(torch.arange(25), torch.arange(25)).T

    def build_work(matcher: Matcher, device: torch.device) -> Work:
        cues, patches = (
            torch.from_numpy(matcher.describe(images, "aerial"))[index].to(device)
            for images, index in zip(layers, indices, strict=True)
        )
        return create_counted_work(
            torch.no_grad()(lambda: matcher.compare(cues, patches, "aerial")), len(cues)
        )

    baseline = build_work(sift, torch.device("cpu"))
    return Case("pairs/s", build_work(dense, setup.device), "SIFT with RANSAC", baseline)
