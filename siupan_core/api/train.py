"""The `train` function: train or fine-tune weights on the user's PAN/MS pairs."""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ..errors import SiupanError, SiupanWarning, require
from ..model.tem import TEM
from ..model.unet import FusionConfig
from ..model.weights import SIUPan, get_bundled_weights_path, load_weights, serialize_weights
from ..options import TrainOptions
from ..raster.inputs import open_pair
from ..results import TrainingResult
from ..runtime import files
from ..runtime.devices import select_device
from ..runtime.progress import Progress, ignore_progress, scale_progress
from ..runtime.resources import get_core_count
from ..runtime.thread_pool import limit_torch_threads
from ..runtime.torch_state import fork_generators, isolate_torch_state, seed_generators
from ..training import datasets
from ..training.loop import Trainer, TrainingStage
from ..training.objectives import Objective
from ..training.validation import evaluate_network, split_dataset

IMAGE_SUFFIXES = ".tif", ".tiff", ".jp2", ".vrt", ".img"
MAX_PAIR_COUNT = 100


@isolate_torch_state()
def train(
    folders: files.Paths,
    output: files.StrPath,
    options: TrainOptions | None = None,
    progress: Progress = ignore_progress,
) -> TrainingResult:
    """Train weights on the pan.* and ms.* images in each of `folders`, or in its subdirectories.

    Repeating an interrupted call resumes from its checkpoint. If `output` already has weights that
    score better, it is kept, and the new weights are written to NAME-rejected.safetensors.
    """
    options, output = options or TrainOptions(), Path(output)
    device, bundled_path = select_device(options.device), get_bundled_weights_path()
    start = Path(options.start or bundled_path)
    files.check_outputs([bundled_path, start], (output, files.WEIGHTS))
    rejected_path = output.with_name(f"{output.stem}-rejected{output.suffix}")
    if output.exists():
        files.check_outputs([start], (rejected_path, files.WEIGHTS))
    pairs = _find_pairs(folders)
    threads = min(max(get_core_count() // 2, 1), 4)
    with fork_generators(device), limit_torch_threads(threads):
        bundled = load_weights(bundled_path).to(device)
        seed_generators(options.seed, device)
        model = (SIUPan(FusionConfig()) if options.from_scratch else load_weights(start)).to(device)
        if model.motion is None and bundled.motion is not None:  # real pairs cannot train one
            model.copy_motion_head(bundled.motion)
        read_progress = scale_progress(progress, 0, 0.03)
        windows, input_files = _read_windows(pairs, bundled.tem, output, read_progress)
        dataset, validation = split_dataset(windows, device)

        def compute_ergas(weights: SIUPan) -> float:
            return evaluate_network(weights.fusion, validation).ergas

        start_score = None if options.start is None else compute_ergas(model)
        fingerprints = [files.compute_fingerprint(path) for path in (start, *input_files)]
        signature = repr((fingerprints, options.from_scratch, options.objective, options.seed))
        checkpoint, stages = output.with_name(f"{output.name}.checkpoint"), _plan_stages(options)
        trainer = Trainer(model, stages, checkpoint, signature)

        def report_step(stage: TrainingStage, fraction: float, loss: float) -> None:
            elapsed = sum(earlier.seconds for earlier in stages[: stages.index(stage)])
            elapsed += fraction * stage.seconds
            progress(0.03 + 0.94 * elapsed / (60 * options.minutes), "Training")

        objective = Objective(native_fraction=1) if options.objective == "paper" else Objective()
        trainer.run_stages(dataset, objective, options.seed, report_step)
        progress(0.97, "Scoring")
        score, bundled_score = compute_ergas(model), compute_ergas(bundled)
        previous_score = math.inf
        with suppress(SiupanError):  # there are no usable weights at `output`
            previous_score = compute_ergas(load_weights(output).to(device))
    path = rejected_path if previous_score < score else output
    with files.write_atomically(path) as staged_path, files.translate_write_errors(path):
        staged_path.write_bytes(serialize_weights(model))
    checkpoint.unlink(missing_ok=True)
    if path != output:
        message = (
            f"The weights in '{output}' have a lower validation error ({previous_score:.4f}) than "
            f"the new ones ({score:.4f}), so they are kept; the new ones are in '{path}'."
        )
        warnings.warn(message, SiupanWarning, stacklevel=3)
    return TrainingResult(
        steps=trainer.state.steps,
        score=score,
        bundled_score=bundled_score,
        start_score=start_score,
        better="trained" if score < bundled_score else "bundled",
    )


def _find_pairs(directories: files.Paths) -> list[tuple[Path, Path]]:
    pairs: dict[Path, tuple[Path, Path]] = {}
    for root in map(Path, files.to_path_list(directories)):
        require(root.is_dir(), f"'{root}' is not a directory; specify one with pan.tif and ms.tif.")
        candidates = [root] if _list_images(root, "pan") else sorted(root.iterdir())
        with_pan = [path for path in candidates if path.is_dir() and _list_images(path, "pan")]
        require(bool(with_pan), f"'{root}' and its subdirectories contain no pan.tif and ms.tif.")
        for directory in with_pan:
            pan, ms = _list_images(directory, "pan"), _list_images(directory, "ms")
            message = f"'{directory}' must contain exactly one pan.* and one ms.* image."
            require(len(pan) == len(ms) == 1, message)
            pairs[pan[0].resolve()] = pan[0], ms[0]
    message = f"Training needs 1 to {MAX_PAIR_COUNT} pairs, got {len(pairs)}."
    require(0 < len(pairs) <= MAX_PAIR_COUNT, message)
    return list(pairs.values())


def _list_images(directory: Path, stem: str) -> list[Path]:
    images = (path for path in directory.iterdir() if path.suffix.lower() in IMAGE_SUFFIXES)
    return sorted(path for path in images if path.stem.lower() == stem)


def _read_windows(
    pairs: Sequence[tuple[Path, Path]], tem: TEM, output: Path, progress: Progress
) -> tuple[list[tuple[datasets.SourceImage, datasets.NativePair]], list[Path]]:
    """Return the windows of `pairs`, and the files that they were read from."""
    windows_per_axis = min(math.isqrt(MAX_PAIR_COUNT // len(pairs)), 3)  # bounds memory use
    windows, input_files = [], []
    for index, (pan, ms) in enumerate(pairs):
        progress(index / len(pairs), "Measuring the pairs")
        with open_pair(pan, [ms]) as pair:
            files.check_output_path(output, pair.files)
            input_files += [
                path for path in pair.files if not path.name.endswith(files.SIDECAR_SUFFIXES)
            ]
            valid_windows = [
                (source, native)
                for source, native in datasets.extract_training_windows(pair, tem, windows_per_axis)
                if len(datasets.find_valid_corners(source.valid, datasets.PATCH_SIZE))
            ]
        if not valid_windows:
            message = f"'{ms}' is left out of training: it is too small or does not match its PAN."
            warnings.warn(message, SiupanWarning, stacklevel=2)
        windows += valid_windows
    return windows, input_files


def _plan_stages(options: TrainOptions) -> list[TrainingStage]:
    seconds = 60 * options.minutes
    tem_fraction, tem_lr, lr = (0.2, 0.01, 0.005) if options.from_scratch else (0.05, 3e-4, 5e-4)
    return [
        TrainingStage("tem", tem_lr, seconds=tem_fraction * seconds),
        TrainingStage("fusion", lr, seconds=(1 - tem_fraction) * seconds),
    ]
