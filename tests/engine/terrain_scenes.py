"""A scene with RPCs over known terrain, and its geometry computed without the engine's code."""

import numpy as np
import rasterio
from rasterio import Affine, warp
from scenes import ALIGNED_SCENE, make_pixel_centers, make_rpcs, write_raster, write_scene_raster

SIZE, SHEAR = 256, 0.15
GEOID_HEIGHT = 45.54  # metres at 45°N 15°E, from NGA's 15-minute grid
DEM_STEP = 5e-5  # degrees
DEM_TRANSFORM, DEM_SHAPE = Affine(DEM_STEP, 0, 14.998, 0, -DEM_STEP, 45.002), (80, 80)


def evaluate_terrain(longitude, latitude):
    """Return heights above the geoid, whose relief displaces the scene by up to 5 pixels."""
    return 420 + 60 * np.sin((longitude - 15) * 1500) + 80 * np.cos((latitude - 45) * 1100)


def project_to_pan(longitude, latitude, height):
    """Return the PAN x and y of a point, by the polynomials of `make_rpcs`."""
    east, north = (longitude - 15) / 0.001, (latitude - 45) / 0.001
    return SIZE / 2 * np.stack([1 + east + SHEAR * north, 1 - north + (height - 300) / 5000])


def get_pixel_lonlat(transform, crs, shape):
    x, y = transform @ make_pixel_centers(*shape)
    return np.reshape(warp.transform(crs, "EPSG:4326", x.ravel(), y.ravel()), (2, *shape))


def get_pan_positions(path):
    """Return the true PAN x and y of each pixel of the orthoimage at `path`."""
    with rasterio.open(path) as dataset:
        lonlat = get_pixel_lonlat(dataset.transform, dataset.crs, dataset.shape)
    return project_to_pan(*lonlat, evaluate_terrain(*lonlat) + GEOID_HEIGHT)


def make_heights(transform=DEM_TRANSFORM, crs="EPSG:4326", shape=DEM_SHAPE):
    return evaluate_terrain(*get_pixel_lonlat(transform, crs, shape))[None].astype("float32")


def write_dem(path, heights=None, transform=DEM_TRANSFORM, crs="EPSG:4326", **profile):
    heights = make_heights() if heights is None else heights
    return write_raster(path, heights, transform, crs=crs, **profile)


def write_rpc_pair(directory, ms=ALIGNED_SCENE.ms, **profile):
    return [
        write_scene_raster(
            directory / name, image, None, rpcs=make_rpcs(image.shape[1], SHEAR), **profile
        )
        for name, image in (("pan.tif", ALIGNED_SCENE.pan), ("ms.tif", ms))
    ]
