"""Time fusion beside other tools, and each feature through each interface, as Markdown tables."""

import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import click
import rasterio
import scenes
import torch
from usage import measure_command

import siupan_core as siupan
from siupan_core import FuseOptions, OutputOptions
from siupan_core.options import declarations

Job = Callable[[], object]
Jobs = tuple[Job, Job, Job | None]  # for the API, the command line and qgis_process

ROOT = Path(__file__).resolve().parents[1]
QGIS_DIRECTORY = ROOT / ".qgis-3.44"
QGIS_COG_LAYOUT = 3
CLI_COMMAND = sys.executable, "-m", "siupan_core"


def create_command_job(*arguments: object) -> Callable[[], subprocess.CompletedProcess[bytes]]:
    return partial(subprocess.run, list(map(str, arguments)), check=True, capture_output=True)


def time_job(job: Job | None, directory: Path) -> str:
    """Delete previous outputs from `directory`, run `job`, and format its duration in seconds."""
    if job is None:
        return ""
    for path in directory.glob("out*.tif"):
        path.unlink()
    start_time = time.perf_counter()
    job()
    return f"{time.perf_counter() - start_time:.1f}"


def create_qgis_job_factory(config_directory: Path) -> Callable[..., Job | None]:
    """Install the plugin in a new profile. The jobs are None unless `make qgis` has run."""
    if not QGIS_DIRECTORY.exists():
        return lambda *_, **__: None
    variables = f"QGIS_CUSTOM_CONFIG_PATH={config_directory}", f"SIUPAN_PYTHON={sys.executable}"
    command = "env", *variables, ROOT / "tools/with_qgis", QGIS_DIRECTORY, "qgis_process"
    plugins_directory = config_directory / "profiles/default/python/plugins"
    plugins_directory.mkdir(parents=True)
    (plugins_directory / "siupan").symlink_to(ROOT)
    create_command_job(*command, "plugins", "enable", "siupan")()

    def create_job(algorithm_id: str, inputs: Sequence[Path], **parameters: object) -> Job:
        input_names = ["PRODUCT"] if len(inputs) == 1 else ["PAN"] + ["MS"] * (len(inputs) - 1)
        items = [*zip(input_names, inputs, strict=False), *parameters.items()]
        arguments = [f"{name}={value}" for name, value in items]
        return create_command_job(*command, "run", f"siupan:{algorithm_id}", "--", *arguments)

    return create_job


def iterate_feature_jobs(directory: Path, size: int) -> Iterator[tuple[str, Jobs]]:
    output_path, fused_path = directory / "out.tif", directory / "fused.tif"
    cli_job = partial(create_command_job, *CLI_COMMAND)
    qgis_job = create_qgis_job_factory(directory / "qgis")
    pair = scenes.write_pair(directory, size)

    def create_fuse_jobs(inputs: Sequence[Path], **values: Any) -> Jobs:
        api_options, flags, parameters = [], [], {}
        for option_class in (FuseOptions, OutputOptions):
            options = {n: option for n, option, _ in declarations(option_class) if n in values}
            api_options.append(option_class(**{name: values[name] for name in options}))
            for name, option in options.items():
                if name == "cog":
                    flags, parameters["LAYOUT"] = [*flags, option.flag], QGIS_COG_LAYOUT
                elif name == "extent":
                    flags += option.flag, *values[name]
                    parameters["EXTENT"] = "{0},{2},{1},{3}".format(*values[name])
                else:
                    flags += option.flag, values[name]
                    parameters[option.parameter] = values[name]
        return (
            partial(siupan.fuse, inputs[0], inputs[1:], output_path, *api_options),
            cli_job("fuse", *inputs, "-o", output_path, *flags),
            qgis_job("fuse", inputs, OUTPUT=output_path, **parameters),
        )

    siupan.fuse(*pair, fused_path)  # also a warm-up for the API
    api_job = partial(siupan.estimate_shift, *pair)
    yield "Shift", (api_job, cli_job("shift", *pair), qgis_job("estimateshift", pair))
    basemap_path = scenes.warp_file(pair[0], directory / "basemap.tif")
    fuse_options: dict[str, dict[str, Any]] = {
        "Fuse": {},
        "Gram-Schmidt": {"method": "gsa"},
        "With the quality layer": {"quality": directory / "out-quality.tif"},
        "To a COG": {"cog": True},
        "To a picture": {"picture": "natural"},
        "An extent of 512 x 512": {"extent": scenes.get_central_extent(size, 512)},
        "A cutline around half": {"cutline": scenes.write_cutline(directory, size)},
        "To another CRS": {"crs": "EPSG:32632"},
        "Aligned to a basemap": {"align_to": basemap_path},
    }
    for name, values in fuse_options.items():
        yield name, create_fuse_jobs(pair, **values)
    yield "To reflectance", create_fuse_jobs([scenes.write_item(directory)], units="reflectance")
    for name, write_scene in scenes.SCENE_WRITERS.items():
        with tempfile.TemporaryDirectory(dir=directory) as scene_directory:
            yield name, create_fuse_jobs(write_scene(Path(scene_directory), size))
    with tempfile.TemporaryDirectory(dir=directory) as scene_directory:
        *rpc_pair, dem_path = scenes.write_rpc_scene(Path(scene_directory), size)
        yield "With a DEM", create_fuse_jobs(rpc_pair, dem=dem_path)
    api_job = partial(siupan.assess, *pair, fused_path)
    assess_job = cli_job("assess", *pair, "--fused", fused_path)
    yield "Assess", (api_job, assess_job, qgis_job("assess", pair, FUSED=fused_path))
    api_job = partial(siupan.compare, *pair)
    yield "Compare", (api_job, cli_job("compare", *pair), qgis_job("compare", pair))
    api_job = partial(siupan.coregister, basemap_path, fused_path, output_path)
    coregister_job = cli_job("coregister", basemap_path, fused_path, "-o", output_path)
    paths = {"REFERENCE": basemap_path, "TARGET": fused_path, "OUTPUT": output_path}
    yield "Co-register", (api_job, coregister_job, qgis_job("coregister", (), **paths))
    csv_path = directory / "pairs.csv"
    csv_path.write_text("pan,ms,output\npan.tif,ms.tif,out1.tif\npan.tif,ms.tif,out2.tif\n")
    yield "Batch of two", (partial(siupan.fuse_batch, csv_path), cli_job("batch", csv_path), None)


def list_tool_commands(pan: Path, ms: Path, output: Path) -> dict[str, tuple[object, ...]]:
    """Return the commands of SIUPan and of the other pansharpening tools that are on the PATH."""
    tiled, fuse = ("-co", "TILED=YES"), (*CLI_COMMAND, "fuse", pan, ms, "-o", output)
    oty_files = "-p", pan, "-ms", ms, "-of", output
    commands: dict[str, tuple[object, ...]] = {
        "`siupan fuse`": fuse,
        "`siupan fuse --method gsa`": (*fuse, "--method", "gsa"),
        "orthority": ("oty", "sharpen", *oty_files, "--no-build-ovw", *tiled),
        "GDAL's Brovey": ("gdal_pansharpen.py", "-threads", "ALL_CPUS", *tiled, pan, ms, output),
    }
    return {name: command for name, command in commands.items() if shutil.which(str(command[0]))}


@click.group()
def main() -> None:
    """Print the wall time of one run of each job."""
    warnings.simplefilter("ignore")


@main.command("tools")
@click.option("--size", default=8192, show_default=True, help="Of generated pairs, in PAN pixels.")
@click.option("--pair", "pairs", nargs=2, multiple=True, type=Path, help="A PAN and an MS.")
def print_tool_table(size: int, pairs: Sequence[Sequence[Path]]) -> None:
    """Time whole processes on each pair, by default on generated ones with 4 and 8 bands."""
    rows: dict[str, list[str]] = {"Command": [], "---": []}
    with tempfile.TemporaryDirectory() as directory:
        output_path = Path(directory, "out.tif")
        generated = (scenes.write_warped_pair(Path(directory), size, count) for count in (4, 8))
        for pan_path, ms_path in pairs or generated:
            with rasterio.open(ms_path) as ms:
                rows["Command"].append(f"{ms.count} bands")
                rows["---"].append("--:")
            for name, command in list_tool_commands(pan_path, ms_path, output_path).items():
                output_path.unlink(missing_ok=True)
                seconds, _, memory_mb, _ = measure_command(*command)
                rows.setdefault(name, []).append(f"{seconds:.1f} s, {memory_mb:.0f} MB")
    for name, cells in rows.items():
        click.echo(f"| {name} | {' | '.join(cells)} |")


@main.command("features")
@click.option("--size", "sizes", multiple=True, default=(1024, 4096), show_default=True)
def print_feature_tables(sizes: tuple[int, ...]) -> None:
    """Time each feature through each interface, on square scenes of each size in PAN pixels."""
    for size in sizes:
        click.echo(f"\n| {size} x {size} | API | Command line | qgis_process |\n|---|--:|--:|--:|")
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            for name, jobs in iterate_feature_jobs(directory, size):
                click.echo(f"| {name} | {' | '.join(time_job(job, directory) for job in jobs)} |")


@main.command("gpu")
@click.option("--size", default=16384, show_default=True)
def print_gpu_table(size: int) -> None:
    """Print the throughput of `fuse` on CUDA, and its largest difference from the CPU's result."""
    cuda = FuseOptions(device="cuda")
    jobs = {
        "The CPU": FuseOptions(device="cpu"),
        "First call": cuda,
        "Later call": cuda,
        "With the shift given": replace(cuda, shift=(scenes.SHIFT_PAN_PIXELS, 0)),
        "`tf32`": replace(cuda, precision="tf32"),
        "`float16`": replace(cuda, precision="float16"),
        "Limited to 1 GB": cuda,
    }
    click.echo("| Job | Seconds | MP/s | Largest difference |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        pair, cpu_values = scenes.write_pair(Path(directory), size), None
        for name, options in jobs.items():
            if name == "Limited to 1 GB":
                torch.cuda.empty_cache()
                torch.cuda.set_per_process_memory_fraction(1e9 / torch.cuda.mem_get_info()[1])
            start_time = time.perf_counter()
            siupan.fuse(*pair, output_path := Path(directory, "out.tif"), options)
            seconds = time.perf_counter() - start_time
            with rasterio.open(output_path) as dataset:
                values = torch.from_numpy(dataset.read()).int()
            output_path.unlink()
            cpu_values = values if cpu_values is None else cpu_values
            difference = "" if options.shift else int((values - cpu_values).abs_().max())
            click.echo(f"| {name} | {seconds:.1f} | {size**2 / 1e6 / seconds:.0f} | {difference} |")


if __name__ == "__main__":
    main()
