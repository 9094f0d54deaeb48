"""Generated images, and small datasets in the directory layouts of the real downloads."""

import json
import warnings

import numpy as np
import rasterio
from PIL import Image
from rasterio.transform import Affine

NORTH_UP = Affine(1, 0, 500_000, 0, -1, 5_000_000)  # on the central meridian of UTM 32: 9 E
SITE_SPELLINGS = {
    "Bern": "Bern",
    "Cilion": "ChillonCastle",
    "Geneve": "Geneva",
    "LacBleu": "LacBlue",
}


def make_noise_image(seed, height=40, width=None):
    return np.random.default_rng(seed).integers(8, 248, (height, width or height, 3), np.uint8)


def make_terrain_image(seed, height=96, width=None):
    """Noise at several scales, which survives resampling and JPEG as aerial imagery does."""
    rng, size = np.random.default_rng(seed), (width or height, height)
    octaves = []
    for scale in (3, 8, 24):
        coarse = rng.integers(30, 226, (size[1] // scale + 2, size[0] // scale + 2, 3), np.uint8)
        octaves.append(Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC))
    return np.mean(octaves, 0).astype(np.uint8)


def write_overlapping_tiles(root, row_count, column_count, suffix=".tif", seed=0):
    """Tiles SEED_ROW_COLUMN of 64 px that overlap by half. Only .tif is georeferenced."""
    image = make_terrain_image(seed, 32 * (row_count + 1), 32 * (column_count + 1))
    for row, column in np.ndindex(row_count, column_count):
        path, tile = root / f"{seed}_{row}_{column}{suffix}", image[32 * row :, 32 * column :]
        if suffix == ".tif":
            offset = Affine.translation(32 * column + 10_000 * seed, 32 * row)
            write_geotiff(path, tile[:64, :64], transform=NORTH_UP @ offset)
        else:
            write_image(path, tile[:64, :64], quality=90)
    return root


def write_image(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(make_noise_image(pixels) if isinstance(pixels, int) else pixels).save(
        path, **options
    )
    return path


def write_geotiff(path, pixels, roles=None, colormap=None, mask=None, **options):
    """`pixels` is [height, width, bands]."""
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, count = pixels.shape
    options = {"driver": "GTiff", "crs": "EPSG:32632", "transform": NORTH_UP} | options
    with (
        warnings.catch_warnings(action="ignore"),
        rasterio.open(
            path, "w", height=height, width=width, count=count, dtype=pixels.dtype, **options
        ) as dataset,
    ):
        if roles:
            dataset.colorinterp = [rasterio.enums.ColorInterp[role] for role in roles.split()]
        if colormap:
            dataset.write_colormap(1, colormap)
        dataset.write(pixels.transpose(2, 0, 1))
        if mask is not None:
            dataset.write_mask(mask)
    return path


def write_separate_geotiff(path, seed, dtype=np.uint8):
    """Write noise whose footprint overlaps that of no other `seed` modulo 997."""
    transform = NORTH_UP @ Affine.translation(100 * (seed % 997), 0)
    return write_geotiff(path, make_noise_image(seed).astype(dtype), transform=transform)


MASA = {"train": ["22678915_15", "22678930_15"], "val": ["22978945_15"], "test": ["22828930_15"]}


def write_masa_release(root):
    for split, names in MASA.items():
        directory = root / "mass_buildings" / split.replace("val", "valid")
        for name in names:
            write_separate_geotiff(directory / "sat" / f"{name}.tiff", int(name[:8]))
            write_geotiff(directory / "map" / f"{name}.tif", make_noise_image(0))
    return root


def write_masa_kaggle(root):
    for split, names in MASA.items():
        for name in names:
            write_image(root / "png" / split / f"{name}.png", int(name[:8]))
            write_image(root / "png" / f"{split}_labels" / f"{name}.png", 0)
            write_separate_geotiff(root / "tiff" / split / f"{name}.tiff", int(name[:8]))
            write_geotiff(root / "tiff" / f"{split}_labels" / f"{name}.tif", make_noise_image(0))
    (root / "metadata.csv").write_text("image_id,split\n")
    return root


def write_masa_airloc(root):
    rows = ["image_id,partition"]
    for number, partition in ((10, 0), (2, 2), (0, 1), (1, 0)):
        write_image(root / "masa_filt" / "image" / f"{number:04}.jpg", number)
        write_image(root / "masa_filt" / "label" / f"{number:04}.jpg", 99)
        rows.append(f"{number:04}.jpg,{partition}")
    (root / "masa_filt" / "list_eval_partition.csv").write_text("\n".join(rows) + "\n")
    return root


def write_xbd(root, layout="png"):
    """Pair n has the noise seeds n (pre) and 100 + n (post). IDs restart with each disaster."""
    for number, split in enumerate(["train", "tier3", "hold", "test"] * 2):
        disaster = ("palu-tsunami", "socal-fire")[number // 4]
        for phase, seed in (("pre", number), ("post", 100 + number)):
            stem = f"{disaster}_{number % 4:08}_{phase}_disaster"
            if layout == "geotiff":
                directory = root / "geotiffs" / split.replace("train", "tier1")
                write_separate_geotiff(directory / "images" / f"{stem}.tif", seed, np.int16)
            elif layout == "png":
                directory = root / f"{split}_images_labels_targets" / split
                write_image(directory / "images" / f"{stem}.png", seed)
                write_image(directory / "targets" / f"{stem}_target.png", 99)
            else:
                directory = root / disaster
                write_image(directory / "images" / f"{stem}.png", seed)
                write_image(directory / "masks" / f"{stem}.png", 99)
            (directory / "labels").mkdir(exist_ok=True)
            (directory / "labels" / f"{stem}.json").write_text("{}")
    return root


def write_mmgag(root, location_count=10):
    """Location n has the noise seed n and lies at latitude 30.5 + n. 96 to 99 are incomplete."""
    coordinates, captions = ["filename,lat,lon"], ["filename,lat,lon,Caption"]
    for number in (*range(location_count), 96, 97, 98, 99):
        stem = f"IMG_{number}"
        if number != 97:
            directory = root / "sat_images_patches" / stem
            if number != 96:
                write_image(directory / "stitched_image.jpg", make_noise_image(number, 88))
            write_image(directory / "sat_5_5.jpg", make_noise_image(number, 8))
        if number != 98:
            write_image(
                root / "ground_images_jpg" / f"{stem}.jpg", make_noise_image(200 + number, 30, 40)
            )
        if number != 99:
            coordinates.append(f"{stem}.HEIC,{30 + number % 50}.5,-90.25")
            captions.insert(1, f'{coordinates[-1]},"Café {number}, by a road"')
    (root / "coordinates.csv").write_text("\n".join(coordinates) + "\n")
    (root / "coords_captions.csv").write_text("\n".join(captions) + "\n", encoding="utf-8")
    return root


def write_swissview(root, site_count=2):
    regions, monuments = [], []
    for number in range(3):
        path = f"data/SwissView100/swisstopo_{number:02}.jpg"
        write_image(root / path, 1000 + number)
        regions.append(
            {"id": f"{number:02}", "aerial_view": path, "LV95_coordinates": [2600, 1200]}
        )
    spellings = [*SITE_SPELLINGS.items(), ("RhineGlacier", "RhoneGlacier")]
    spellings += [(f"Site{n}", f"Site{n}") for n in range(10)]
    for number in range(25 * site_count):
        json_name, file_name = spellings[number // 25]
        aerial = f"data/SwissViewMonuments/aerial_view/{{}}_{number % 25:02}.png"
        ground = "data/SwissViewMonuments/ground_view/{}_00."
        write_image(root / aerial.format(file_name), number)
        write_image(root / (ground.format(file_name) + "jpeg"), 2000 + number // 25)
        monuments.append(
            {
                "id": f"{number:03}",
                "ground_view": ground.format(json_name) + "jpg",
                "aerial_view": aerial.format(json_name),
            }
        )
    (root / "SwissView100.json").write_text(json.dumps(regions))
    (root / "SwissViewMonuments.json").write_text(json.dumps(monuments[::-1]))
    return root


def write_image_directory(root, count=10):
    for number in range(count):
        write_image(root / f"{number}.png", number)
    return root


def get_scene_ids(dataset, split="all", grid=5):
    return [scene.id for scene in dataset.scenes(split, grid)]
