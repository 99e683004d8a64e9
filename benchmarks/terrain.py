"""Time fusion with a DEM against fusion alone, and against fusion followed by `gdalwarp -rpc`."""

import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import click
import numpy as np
import rasterio
from scenes import CRS, ROTATION_DEGREES, RPC_PIXEL_METERS, write_rpc_scene
from usage import MEGABYTE, Usage, measure_command


def measure_gdalwarp(fused_path: Path, dem: Path, fusion: Usage) -> Usage:
    """Return the usage of `fusion` followed by the orthorectification of its output."""
    warp = measure_command(
        *("gdalwarp", "-rpc", "-to", f"RPC_DEM={dem}", "-t_srs", CRS, "-r", "cubic"),
        *("-tr", RPC_PIXEL_METERS, RPC_PIXEL_METERS, "-multi", "-wo", "NUM_THREADS=ALL_CPUS"),
        *("-co", "TILED=YES", fused_path, fused_path.with_name("warped.tif")),
    )
    return Usage(
        fusion.seconds + warp.seconds,
        fusion.cpu_seconds + warp.cpu_seconds,
        max(fusion.memory_mb, warp.memory_mb),
        fused_path.stat().st_size / MEGABYTE,
    )


def measure_jobs(size: int, rotation: float, method: str, runs: int) -> dict[str, Usage]:
    """Return the lowest figures of `runs` runs. With 0, run only the fusion with a DEM, once."""
    with tempfile.TemporaryDirectory() as name:
        *pair, dem = write_rpc_scene(Path(name), size, rotation)
        output_path = Path(name, "fused.tif")
        fuse = sys.executable, "-m", "siupan_core", "fuse", *pair, "--method", method

        def measure_fusion(*flags: object) -> Usage:
            output_path.unlink(missing_ok=True)
            return measure_command(*fuse, "-o", output_path, *flags)

        if not runs:
            return {"Fusion with a DEM": measure_fusion("--dem", dem)}
        rounds = [(measure_fusion("--dem", dem), measure_fusion()) for _ in range(runs)]
        with_dem, alone = (Usage(*figures) for figures in np.min(rounds, axis=0))
        usages = {"Fusion alone": alone, "Fusion with a DEM": with_dem}
        if shutil.which("gdalwarp"):
            job = "Fusion, then `gdalwarp -rpc -r cubic`"
            usages[job] = measure_gdalwarp(output_path, dem, alone)
        return usages


@click.command()
@click.option("--size", default=8192, show_default=True, help="In PAN pixels.")
@click.option("--runs", default=2, show_default=True, help="The lowest of each figure is printed.")
@click.option("--rotation", default=ROTATION_DEGREES, show_default=True, help="Degrees from north.")
@click.option("--method", default="siupan", show_default=True)
@click.option("--memory", is_flag=True, help="Compare with ten times the area; writes 8 GB.")
def main(size: int, runs: int, rotation: float, method: str, memory: bool) -> None:
    """Print the time, the memory and the temporary storage of each job on a four-band scene."""
    warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
    click.echo("| PAN | Job | Seconds | Ratio | CPU seconds | Memory, MB | Temporary, MB |")
    click.echo("|---|---|--:|--:|--:|--:|--:|")
    for side in (size, int(size * 10**0.5) // 4 * 4) if memory else (size,):
        usages = measure_jobs(side, rotation, method, 0 if memory else runs)
        baseline_seconds = next(iter(usages.values())).seconds
        for job, (seconds, cpu_seconds, *sizes_mb) in usages.items():
            times = f"{seconds:.1f} | {seconds / baseline_seconds:.2f} | {cpu_seconds:.1f}"
            megabytes = " | ".join(f"{size_mb:.0f}" for size_mb in sizes_mb)
            click.echo(f"| {side} x {side} | {job} | {times} | {megabytes} |")


if __name__ == "__main__":
    main()
