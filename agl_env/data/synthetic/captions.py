"""Captions and region descriptions, generated from a cell's land cover map."""

import numpy as np

from agl_env.data.synthetic.canvas import LandCover

AREA_CLASSES = {
    "pasture": (LandCover.PASTURE,),
    "green crops": (LandCover.CROPS,),
    "ripe wheat": (LandCover.WHEAT,),
    "ploughed fields": (LandCover.PLOUGHED,),
    "forest": (LandCover.FOREST,),
    "a residential area": (LandCover.GARDENS, LandCover.HOUSE),
    "an industrial area": (LandCover.YARD, LandCover.WAREHOUSE),
    "a lake": (LandCover.LAKE,),
}
LINE_CLASSES = {"river": LandCover.RIVER, "highway": LandCover.HIGHWAY, "road": LandCover.ROAD}
POSITION_NAMES = (
    ("north-west", "north", "north-east"),
    ("west", "middle", "east"),
    ("south-west", "south", "south-east"),
)
MIN_AREA_FRACTION = 0.06  # a class that covers less of the cell is not mentioned

# [left, top, right, bottom] as fractions of the cell's side, and a description.
type Region = tuple[list[float], str]


def generate_caption(cover: np.ndarray) -> str:
    """Describe the areas in `cover` [side, side], and the edges that its linear features cross."""
    edges = {"north": cover[0], "east": cover[:, -1], "south": cover[-1], "west": cover[:, 0]}
    sentences = [_describe_areas(cover)]
    for name, line_class in LINE_CLASSES.items():
        exits = [direction for direction, edge in edges.items() if line_class.value in edge]
        if len(exits) == 2 and name != "road":
            sentences.append(f"A {name} runs {exits[0]} to {exits[1]}.")
        elif exits:
            subject = "Roads lead" if name == "road" and exits[1:] else f"A {name} leads"
            sentences.append(f"{subject} {_join_phrases(exits)}.")
    return " ".join(filter(None, sentences))


def _describe_areas(cover: np.ndarray) -> str:
    """Name the three largest area classes and the position of each centroid."""
    counts = np.bincount(cover.ravel(), minlength=len(LandCover))
    fractions = {
        name: counts[list(classes)].sum() / cover.size for name, classes in AREA_CLASSES.items()
    }
    phrases = []
    for name in sorted(fractions, key=lambda name: -fractions[name])[:3]:
        if fractions[name] > 0.5:
            phrases.append(f"mostly {name}")
        elif fractions[name] >= MIN_AREA_FRACTION:
            mask = np.any([cover == area_class.value for area_class in AREA_CLASSES[name]], 0)
            row, column = (
                np.digitize(axis.mean() + 0.5, (0.4 * len(cover), 0.6 * len(cover)))
                for axis in np.nonzero(mask)
            )
            phrases.append(f"{name} in the {POSITION_NAMES[row][column]}")
    if phrases[1:] and max(fractions.values()) > 0.5:
        phrases = [f"{phrases[0]}, with {_join_phrases(phrases[1:])}"]
    return f"{_join_phrases(phrases).capitalize()}." if phrases else ""


def find_regions(cover: np.ndarray) -> list[Region]:
    """Describe the largest connected component of each class in `cover` [side, side].

    A description names the class and its main neighbour but no position, so grounding it
    requires the image.
    """
    from scipy import ndimage

    classes = AREA_CLASSES | {f"a {name}": (value,) for name, value in LINE_CLASSES.items()}
    masks = {
        name: np.isin(cover, [member.value for member in members])
        for name, members in classes.items()
    }
    regions = []
    for name, mask in masks.items():
        if mask.mean() < MIN_AREA_FRACTION:
            continue
        labels = ndimage.label(mask)[0]
        component = labels == 1 + np.bincount(labels.ravel())[1:].argmax()
        border = ndimage.binary_dilation(component, iterations=2) & ~mask
        neighbour = max(masks, key=lambda other: (masks[other] & border).sum())
        rows, columns = np.nonzero(component)
        box = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
        text = f"{name} next to {neighbour}." if (masks[neighbour] & border).any() else f"{name}."
        regions.append(((box / len(cover)).tolist(), text.capitalize()))
    return regions


def _join_phrases(phrases: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))
