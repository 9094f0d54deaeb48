"""Images with captions and captioned regions."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from agl_env.data.scene import ImageSource, Scene
from agl_env.store import compute_digest

MAX_FRAME_DISTANCE = 5  # frames of one flight that are at most this far apart match each other


class BoundingBox(NamedTuple):
    """A box's centre and size, as fractions of the image's width and height."""

    x: float
    y: float
    width: float
    height: float

    @classmethod
    def from_corners(cls, left: float, top: float, right: float, bottom: float) -> Self:
        """Build a box from the positions of its edges."""
        return cls((left + right) / 2, (top + bottom) / 2, right - left, bottom - top)

    @property
    def corners(self) -> tuple[float, ...]:
        """(left, top, right, bottom), clipped to [0, 1]."""
        dx, dy = self.width / 2, self.height / 2
        edges = self.x - dx, self.y - dy, self.x + dx, self.y + dy
        return tuple(min(1.0, max(0.0, edge)) for edge in edges)


class CaptionedRegion(NamedTuple):
    """A box and the sentence that describes its content."""

    box: BoundingBox
    text: str


class CorpusRecord(NamedTuple):
    """One gallery image and its annotations."""

    image: ImageSource
    place: str  # the ID of the geographic location
    name: str  # identifies the image in search results
    captions: Sequence[str]
    regions: Sequence[CaptionedRegion] = ()
    frame: int = 0  # the index within a flight over `place`


@dataclass(frozen=True)
class Corpus:
    """One split of a text-image retrieval dataset.

    Attributes:
        name: The dataset's name in results.
        records: The gallery, in the order of its score columns.
        source_digests: Content digests, to compare with a model's `trained_on`.
        label_source: The origin of the captions: "dataset", "synthetic" or "model-labelled".
        scenes: The scenes behind a raster dataset's records.
    """

    name: str
    records: Sequence[CorpusRecord]
    source_digests: frozenset[str]
    label_source: str
    scenes: Sequence[Scene] = ()

    @cached_property
    def captions(self) -> list[tuple[int, str]]:
        """(index in `records`, text) of every caption."""
        return [(row, text) for row, record in enumerate(self.records) for text in record.captions]

    @cached_property
    def content_digest(self) -> str:
        """A digest of the images, annotations and matches, independent of file names."""
        return compute_digest(
            [
                (
                    record.image.digest(),
                    self._rows_by_place[record.place][0],
                    record.frame,
                    list(record.captions),
                    [(*map(float, region.box), region.text) for region in record.regions],
                )
                for record in self.records
            ]
        )

    @cached_property
    def _rows_by_place(self) -> dict[str, list[int]]:
        rows = defaultdict(list)
        for row, record in enumerate(self.records):
            rows[record.place].append(row)
        return rows

    def get_matching_rows(self, row: int) -> np.ndarray:
        """Return the indices of the records that are true matches of record `row`, itself too."""
        records, frame = self.records, self.records[row].frame
        rows = self._rows_by_place[records[row].place]
        return np.array([i for i in rows if abs(records[i].frame - frame) <= MAX_FRAME_DISTANCE])
