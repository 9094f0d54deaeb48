"""A finished search as the contents of result.json and route.geojson."""

import math
from typing import Any

import numpy as np

from agl_env.data.georeferencing import GEOJSON_DECIMALS, build_line_geometry
from agl_experiments.locate.estimation import Estimate
from agl_experiments.locate.orthophoto import Orthophoto, compute_ground_offsets

RESULT_FILE, GEOJSON_FILE, IMAGE_FILE = "result.json", "route.geojson", "route.png"


def compute_cell_centres(cells: list[int], shape: tuple[int, int]) -> np.ndarray:
    """Return [N, 2]: x and y, in cells."""
    return np.stack(np.divmod(cells, shape[1])[::-1], 1) + 0.5


def build_result(
    orthophoto: Orthophoto, estimate: Estimate, route: list[int], **details: Any
) -> dict[str, Any]:
    """Return the content of `RESULT_FILE`. The location is null unless the cue was found."""
    location = _describe_location(orthophoto, estimate)
    return {
        "found": estimate.found,
        "confidence": round(estimate.confidence, 4),
        **(location if estimate.found else dict.fromkeys(location)),
        "best_guess": None if estimate.found else location,
        **details,
        "rows": orthophoto.shape[0],
        "columns": orthophoto.shape[1],
        "cell_size": orthophoto.cell_size.round(2).tolist(),
        "route": route,
    }


def build_geojson(
    orthophoto: Orthophoto, estimate: Estimate, route: list[int]
) -> dict[str, Any] | None:
    """Return the route, and a found cue's centre and footprint; None without georeferencing."""
    line = orthophoto.convert_to_lon_lat(compute_cell_centres(route, orthophoto.shape))
    centre = orthophoto.convert_to_lon_lat(np.array([estimate.centre]))
    if line is None or centre is None:
        return None
    geometries = {"route": build_line_geometry(line)}
    if estimate.found:
        geometries["centre"] = build_line_geometry(centre)
    if estimate.found and estimate.pose:
        # RFC 7946 has an outer ring run counterclockwise.
        ring = orthophoto.convert_to_lon_lat(estimate.pose.corners[[0, 3, 2, 1, 0]])
        if ring is not None:
            ring[0] = np.unwrap(ring[0], period=360)
            coordinates = [ring.T.round(GEOJSON_DECIMALS).tolist()]
            geometries["footprint"] = {"type": "Polygon", "coordinates": coordinates}
    properties = {"found": estimate.found, "confidence": round(estimate.confidence, 4)}
    features = [
        {"type": "Feature", "geometry": geometry, "properties": {"name": name, **properties}}
        for name, geometry in geometries.items()
    ]
    return {"type": "FeatureCollection", "features": features}


def _describe_location(orthophoto: Orthophoto, estimate: Estimate) -> dict[str, Any]:
    x, y = (estimate.centre * orthophoto.cell_size).round(1).tolist()
    location = {"goal_cell": estimate.goal_cell, "x": x, "y": y}
    location |= dict.fromkeys(["lat", "lon", "heading", "width_metres", "footprint"])
    lon_lat = orthophoto.convert_to_lon_lat(estimate.centre + np.array([[0, 0], [0, -0.01]]))
    grid_heading = 0.0  # of the image's top, from true north
    if lon_lat is not None:
        location["lon"], location["lat"] = lon_lat[:, 0].round(GEOJSON_DECIMALS).tolist()
        up = compute_ground_offsets(lon_lat)[1]
        grid_heading = math.degrees(math.atan2(up.real, up.imag))
    if pose := estimate.pose:
        location["heading"] = round(pose.heading + grid_heading, 1) % 360
        location["footprint"] = (pose.corners * orthophoto.cell_size).round(1).tolist()
        if orthophoto.cell_metres:
            location["width_metres"] = round(pose.width * orthophoto.cell_metres, 1)
    return location


def format_location(result: dict[str, Any]) -> str:
    """Return one line that says where the cue of a `build_result` lies."""
    if not result["found"]:
        return f"not found (confidence of the best guess {result['confidence']:.2f})"
    position = f"x {result['x']:.0f}, y {result['y']:.0f}"
    if result["lat"] is not None:
        position += f" (lat {result['lat']:.6f}, lon {result['lon']:.6f})"
    return (
        f"found in cell {result['goal_cell']} at {position}, confidence {result['confidence']:.2f}"
    )
