"""Fusion of band files, VRT mosaics, unusual paths, and very small and very large scenes."""

import subprocess
import sys
import warnings
from itertools import product

import numpy as np
import pytest
import rasterio
from scenes import (
    ALIGNED_SCENE,
    MAX_RELATIVE_RMSE,
    UTM_CRS,
    compute_relative_rmse,
    make_scene,
    make_transform,
    read_raster,
    write_scene_pair,
    write_scene_raster,
)

from siupan_core import FuseOptions, OutputOptions, Placement, SiupanWarning, fuse, fuse_arrays

pytestmark = pytest.mark.filterwarnings("error::siupan_core.SiupanWarning")

PAN, MS, REFERENCE, RATIO = ALIGNED_SCENE
SCENE_SIZE = PAN.shape[-1]

# Reads VmHWM, because the peak that getrusage reports starts from that of the parent process.
PRINT_PEAK_MEMORY = """
import re, sys, pathlib, siupan_core
method, output, *paths = sys.argv[1:]
options = siupan_core.FuseOptions(method=method, threads=1, tile_size=512)
for pan, ms in zip(paths[::2], paths[1::2]):
    siupan_core.fuse(pan, ms, output, options)
    print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def write_vrt(path, size, transform, band_sources):
    """Write a square VRT; each band has a list of (path, band, size, left, top) sources."""

    def format_source(source_path, band, source_size, left, top):
        dimensions = f'xSize="{source_size}" ySize="{source_size}"'
        return (
            f"<SimpleSource><SourceFilename>{source_path}</SourceFilename>"
            f'<SourceBand>{band}</SourceBand><SrcRect xOff="0" yOff="0" {dimensions}/>'
            f'<DstRect xOff="{left}" yOff="{top}" {dimensions}/></SimpleSource>'
        )

    bands = "".join(
        '<VRTRasterBand dataType="UInt16"><NoDataValue>0</NoDataValue>'
        f"{''.join(format_source(*source) for source in sources)}</VRTRasterBand>"
        for sources in band_sources
    )
    path.write_text(
        f'<VRTDataset rasterXSize="{size}" rasterYSize="{size}"><SRS>{UTM_CRS}</SRS>'
        f"<GeoTransform>{str(transform.to_gdal())[1:-1]}</GeoTransform>{bands}</VRTDataset>"
    )
    return path


def write_mosaic_pair(directory, size, offsets):
    """Write VRTs of `size` PAN pixels with a copy of the scene at each (x, y) from `offsets`."""

    def write_mosaic(path, band_count, ratio):
        origins = list(product([offset // ratio for offset in offsets], repeat=2))
        sources = [
            [(path, band + 1, SCENE_SIZE // ratio, *origin) for origin in origins]
            for band in range(band_count)
        ]
        return write_vrt(path.with_suffix(".vrt"), size // ratio, make_transform(ratio), sources)

    pan_path, ms_path = write_scene_pair(directory, ALIGNED_SCENE)
    return write_mosaic(pan_path, 1, 1), write_mosaic(ms_path, len(MS), RATIO)


def test_fuse_accepts_band_files_as_list_or_vrt(tmp_path, pan_path, output_path, baseline_fusion):
    transform = make_transform(4)
    band_paths = [
        write_scene_raster(tmp_path / f"{index}.tif", MS[[index]], transform, nodata=0)
        for index in range(4)
    ]
    sources = [[(path, 1, 64, 0, 0)] for path in band_paths]
    for ms in (band_paths, write_vrt(tmp_path / "ms.vrt", 64, transform, sources)):
        fuse(pan_path, ms, output_path)
        assert np.array_equal(read_raster(output_path), np.maximum(baseline_fusion, 1))


def test_fuse_accepts_paths_with_special_characters(tmp_path, baseline_fusion):
    directory = tmp_path / "R&D scène 1"
    paths = write_scene_pair(directory, ALIGNED_SCENE)
    fuse(*paths, directory / "fusé.tif", None, OutputOptions(cog=True))
    assert np.array_equal(read_raster(directory / "fusé.tif"), baseline_fusion)


def test_fuse_leaves_no_tile_seams_in_odd_sized_crop(pan_path, ms_path, output_path):
    write_scene_raster(pan_path, PAN[:, 5:236, 2:251], make_transform(1, left=2, top=5))
    fuse(pan_path, ms_path, output_path)
    expected = read_raster(output_path)
    fuse(pan_path, ms_path, output_path, FuseOptions(tile_size=96))
    assert np.abs(read_raster(output_path) - expected).max() <= 1


@pytest.mark.parametrize("size", [(16, 16), (20, 36), (16, 400), (52, 48)])
def test_fuse_arrays_accepts_tiny_images(size):
    scene = make_scene(size)
    with warnings.catch_warnings(action="ignore", category=SiupanWarning):
        fused, result = fuse_arrays(scene.pan, scene.ms, Placement(4, 4))
    assert np.hypot(result.dx, result.dy) <= (result.uncertainty or 0)
    assert np.isfinite(fused).all()
    assert compute_relative_rmse(fused, scene.reference, border=2) < 1.5 * MAX_RELATIVE_RMSE


def test_fuse_writes_bigtiff_when_uncompressed_size_exceeds_4_gb(tmp_path, output_path):
    output_options = OutputOptions(dtype="float64", creation_options={"COMPRESS": "DEFLATE"})
    pair = write_mosaic_pair(tmp_path, 12_000, [5888])
    fuse(*pair, output_path, FuseOptions(shift=(0, 0)), output_options)
    assert output_path.read_bytes()[:4] == b"II+\0"
    with rasterio.open(output_path) as dataset:
        fused = dataset.read(window=((5888, 6144), (5888, 6144)))
    assert compute_relative_rmse(fused, REFERENCE) < MAX_RELATIVE_RMSE


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(("method", "coverage"), [("siupan", "corners"), ("gsa", "full")])
def test_fuse_peak_memory_is_independent_of_scene_size(
    tmp_path, output_path, monkeypatch, method, coverage
):
    # Only full coverage reveals memory retained per tile, and only GSA is fast enough for it.
    # The baseline is 4096 pixels, because a scene of 2048 is a single clipped registration chunk,
    # which needs less memory than the full-size chunks of any larger scene.
    paths = []
    for size in (4096, 8192):
        offsets = range(0, size, SCENE_SIZE) if coverage == "full" else (0, size - SCENE_SIZE)
        paths += write_mosaic_pair(tmp_path / str(size), size, offsets)

    # A fixed threshold makes glibc unmap large freed blocks, so that the peak reflects live memory.
    # With the default, heap fragmentation varies the peak by 50 MB between runs.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(4 << 20))
    command = [sys.executable, "-c", PRINT_PEAK_MEMORY, method, output_path, *paths]
    small_peak_kb, large_peak_kb = map(int, subprocess.check_output(command).split())
    # Block caches grow with the scene width. Loading the whole PAN would add 100 MB.
    assert large_peak_kb - small_peak_kb < 60_000
