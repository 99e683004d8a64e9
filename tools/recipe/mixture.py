"""The training set: real and generated images, their augmentations and their sampling weights."""

import math
import multiprocessing
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.nn import functional as F

from siupan_core.runtime.resources import get_core_count
from siupan_core.training.batches import PairDataset
from siupan_core.training.datasets import PatchSampler, SourceImage

from .archive import Scene
from .generated import generate_scene
from .sensors import SimulatedDataset

PATCH_SIZE = 128
MAX_AUGMENTED_SIZE = 640
KIND_WEIGHTS = {"pairs": 0.26, "aerial": 0.14, "crisp": 0.32, "coarse": 0.06, "generated": 0.22}
# The probability of each range of pixel size factors; None is the unmodified image.
SCALE_RANGES: dict[str, dict[tuple[float, float] | None, float]] = {
    "pairs": {None: 0.45, (1.05, 1.8): 0.42, (0.5, 0.9): 0.13},
    "aerial": {(1.3, 2.5): 0.85, (0.8, 1.2): 0.15},
    "crisp": {None: 0.25, (1.1, 1.9): 0.62, (0.55, 0.9): 0.13},
    "coarse": {None: 0.5, (1.1, 1.7): 0.45, (0.6, 0.9): 0.05},
    "generated": {None: 1},
}
# Excluded from training; used to calibrate the error head and to compare networks.
VALIDATION_SCENES = (
    "spacenet-shanghai-1920",
    "spacenet-vegas-1521",
    "spacenet-paris-496",
    "landsat8-navarre",
)

# The images that supply spectra to generated scenes. Global, so that forked workers inherit it.
_spectra_groups: list[list[SourceImage]] = []


def build_training_set(
    scenes: Sequence[Scene],
    generated_count: int,
    copy_count: int,
    seed: int,
    device: torch.device,
    patch_size: int = PATCH_SIZE,
) -> SimulatedDataset:
    """Each image gets `copy_count` rotated copies per range of scales; each count needs 2 GB."""
    scenes = [scene for scene in scenes if scene.name not in VALIDATION_SCENES]
    scenes = [scene for scene in scenes if scene.source.valid.sum() > PATCH_SIZE**2]
    by_kind: dict[str, list[SourceImage]] = defaultdict(list)
    for scene in scenes:
        by_kind[scene.kind].append(scene.source)
    _spectra_groups[:] = [*by_kind.values(), by_kind["pairs"]]
    with multiprocessing.get_context("fork").Pool(get_core_count()) as pool:
        images = pool.map(_generate_bands, [(seed, index) for index in range(generated_count)])
    valid = torch.ones(images[0].shape[1:], dtype=torch.bool)
    by_kind["generated"] = [SourceImage(torch.from_numpy(image), valid) for image in images]

    sources, weights = zip(*_augment_sources(by_kind, copy_count, seed, device), strict=True)
    native_pairs = [s.native.to(device) for s in scenes if s.native and len(s.native.patch_corners)]
    return SimulatedDataset(PatchSampler(sources, weights, patch_size, device), native_pairs)


def build_validation_sets(
    scenes: Sequence[Scene], device: torch.device
) -> tuple[PairDataset, SimulatedDataset]:
    """Return the validation scenes reduced with their own geometry, and with random sensors."""
    sources = [scene.source for scene in scenes if scene.name in VALIDATION_SCENES]
    sampler = PatchSampler(sources, [1.0] * len(sources), PATCH_SIZE, device)
    return PairDataset(sources, [], device), SimulatedDataset(sampler, [])


def _generate_bands(seed: tuple[int, int]) -> np.ndarray:
    random = np.random.default_rng(seed)
    group = _spectra_groups[random.integers(len(_spectra_groups))]
    return generate_scene(random, group[random.integers(len(group))]).bands.numpy()


def _augment_sources(
    by_kind: dict[str, list[SourceImage]], copy_count: int, seed: int, device: torch.device
) -> Iterator[tuple[SourceImage, float]]:
    """Yield each source and its rotated, rescaled copies, with their sampling weights."""
    random = np.random.default_rng(seed)
    for kind, sources in by_kind.items():
        scores = [1.0 if kind == "generated" else _compute_source_weight(s) for s in sources]
        weights = KIND_WEIGHTS[kind] * np.divide(scores, sum(scores))
        for source, weight in zip(sources, weights, strict=True):
            pan = None if source.pan is None else source.pan.to(device)
            source = SourceImage(source.bands.to(device), source.valid.to(device), pan)
            for scale_range, probability in SCALE_RANGES[kind].items():
                if scale_range is None:
                    yield source, float(weight * probability)
                    continue
                copy_weight = float(weight * probability / copy_count)
                for scale in random.uniform(*scale_range, copy_count):
                    yield _rotate_and_rescale(source, scale, random), copy_weight


def _compute_source_weight(source: SourceImage) -> float:
    """Weight a source by contrast and area, because uniform fields and water are uninformative."""
    gradients = source.bands.diff(dim=1)[:, source.valid[1:] & source.valid[:-1]]
    values = source.bands[:, source.valid]
    contrast = gradients.std(1) / (values.mean(1) - 0.8 * values.amin(1))
    return float(contrast.mean().clamp_max(0.25).nan_to_num() * source.valid.sum() ** 0.7)


def _rotate_and_rescale(
    source: SourceImage, scale: float, random: np.random.Generator
) -> SourceImage:
    """Resample `source` at a random angle and `scale` times the pixel size, with reflection."""
    rows, columns = source.valid.shape
    size = min(max(int(math.sqrt(rows * columns) / scale), PATCH_SIZE + 24), MAX_AUGMENTED_SIZE)
    angle, (x, y) = random.uniform(0, math.tau), random.uniform(-1, 1, 2)
    cos, sin, extent = math.cos(angle), math.sin(angle), size * scale
    affine = [
        [cos * extent / columns, -sin * extent / columns, x * max(1 - extent / columns, 0)],
        [sin * extent / rows, cos * extent / rows, y * max(1 - extent / rows, 0)],
    ]
    image = torch.cat([source.layers, source.valid[None]])[None]
    grid = F.affine_grid(image.new_tensor([affine]), [1, 1, 2 * size, 2 * size], False)
    image = F.avg_pool2d(F.grid_sample(image, grid, "bicubic", "reflection", False), 2)[0]
    band_count, valid = len(source.bands), (image[-1] - 1).abs() < 1e-3
    pan = None if source.pan is None else image[band_count:-1]
    return SourceImage(image[:band_count], valid, pan)
