"""Drone poses from KML tours, one file per place."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean
from xml.etree import ElementTree

from agl_encoders.retrieval.datasets.cross_view import RetrievalSample
from agl_env.data import oblique
from agl_env.data.oblique import Pose
from agl_env.data.raster import Raster
from agl_env.errors import AGLError

TOUR_FILE_PATTERN = re.compile(r"(tour_)?(\d+)\.kml", re.IGNORECASE)
PLACEMARK_DIRECTORY = "first-key"  # its <place>.kml files locate buildings, and are not tours


def read_tour(path: Path) -> list[Pose]:
    """Read the `LookAt` of each `FlyTo`, or every `LookAt` if there is no `FlyTo`.

    Returns:
        The poses, with lengths in metres. Empty for a placemark, which has one `LookAt`.

    Raises:
        AGLError: The file is not XML, or a `LookAt` has no positive range or a non-finite value.
    """
    try:
        root = ElementTree.parse(path)
        steps, look_ats = root.findall(".//{*}FlyTo/{*}LookAt"), root.findall(".//{*}LookAt")
        return [_parse_look_at(each) for each in steps or (look_ats if len(look_ats) > 1 else ())]
    except (ElementTree.ParseError, ValueError) as error:
        raise AGLError(f"{path} is not a KML tour ({error}); repair it or remove it") from error


def _parse_look_at(element: ElementTree.Element) -> Pose:
    heading, tilt, target_altitude = (
        float(element.findtext(f"{{*}}{name}", "0")) for name in ("heading", "tilt", "altitude")
    )
    pose = Pose.looking(heading % 360, tilt, float(element.findtext("{*}range", "nan")))
    if not (math.isfinite(sum(pose) + target_altitude) and pose.range > 0):
        raise ValueError("a LookAt needs finite values and a range above 0")
    return pose._replace(altitude=pose.altitude + target_altitude)


def select_pose_index(frame: int, frame_count: int, pose_count: int) -> int:
    """Spread the frames 1 to `frame_count` evenly over a tour of `pose_count` poses."""
    stride = pose_count // frame_count
    # University-1652's 54 frames take every fifth pose, and the tour continues to a 55th camera.
    if pose_count <= stride * (frame_count + 1):
        return (frame - 1) * stride
    return (frame - 1) * pose_count // frame_count


class TourIndex:
    """The files tour_<place>.kml or, failing that, <place>.kml among a benchmark's `paths`."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths: dict[int, Path] = {}
        for path in paths:
            match = TOUR_FILE_PATTERN.fullmatch(path.name)
            if match and match[1]:
                self.paths[int(match[2])] = path
            elif match and path.parent.name.lower() != PLACEMARK_DIRECTORY:
                self.paths.setdefault(int(match[2]), path)

    def attach_poses(self, samples: Sequence[RetrievalSample]) -> list[RetrievalSample]:
        """Give each numbered frame, such as image-07.jpeg, a pose from its place's tour, if any.

        No file states a satellite image's ground extent, so lengths are scaled to make the tour's
        mean range that of the simulated views.

        Raises:
            AGLError: A tour cannot be read, or has fewer poses than its place has frames.
        """
        frames_by_place: dict[int, dict[int, int]] = defaultdict(dict)  # sample index -> frame
        for index, sample in enumerate(samples):
            assert isinstance(sample.image, Raster)
            if match := re.search(r"\d+$", sample.image.path.stem):
                frames_by_place[int(sample.place)][index] = int(match[0])
        # Taken over all places, so that a missing last frame does not shift its place's poses.
        frame_count = max((max(each.values()) for each in frames_by_place.values()), default=0)
        posed = list(samples)
        for place, frames in frames_by_place.items():
            if place not in self.paths or not (tour := read_tour(self.paths[place])):
                continue
            scale = fmean(oblique.RANGE_LIMITS) / fmean(pose.range for pose in tour)
            for index, frame in frames.items():
                if not 1 <= frame <= len(tour):
                    raise AGLError(
                        f"{self.paths[place]} has {len(tour)} poses, so none for frame {frame}; "
                        "frames count from 1, and each needs a LookAt"
                    )
                pose = tour[select_pose_index(frame, min(frame_count, len(tour)), len(tour))]
                pose = pose._replace(altitude=pose.altitude * scale, range=pose.range * scale)
                posed[index] = samples[index]._replace(pose=pose)
        return posed
