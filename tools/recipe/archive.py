"""A compressed archive of the registered imagery, so that training needs only PyTorch."""

import io
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from siupan_core.image.pair import Placement
from siupan_core.model.basis import SpectralBasis
from siupan_core.sensor.geometry import SensorGeometry
from siupan_core.training.datasets import NativePair, SourceImage

# Quantization steps per mean absolute difference of adjacent pixels. The quantization noise is 6%
# of that difference, or 10% for oversampled imagery, which is downsampled before use.
QUANTIZATION_STEPS, OVERSAMPLED_QUANTIZATION_STEPS = 5, 3


class Scene(NamedTuple):
    name: str
    kind: str  # a key of `mixture.KIND_WEIGHTS`
    source: SourceImage
    native: NativePair | None = None


def serialize_archive(scenes: Iterable[Scene]) -> bytes:
    buffer = io.BytesIO()
    torch.save([_pack_scene(scene) for scene in scenes], buffer)
    return buffer.getvalue()


def read_archive(path: Path) -> list[Scene]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(_unpack_scene, torch.load(path, weights_only=True)))


def _encode_image(image: Tensor, steps: int) -> dict[str, Any]:
    """Apply PCA, quantization, vertical differencing, zigzag coding, byte shuffling and deflate."""
    step_size = (image.diff(dim=2).abs().mean((1, 2)) / steps).clamp_min(1e-6)
    scaled = image / step_size[:, None, None]
    gradients = scaled.diff(dim=1).flatten(1)
    axes = torch.linalg.eigh(gradients @ gradients.T).eigenvectors
    quantized = torch.tensordot(axes.T, scaled, 1).round().int().numpy()
    differences = np.diff(quantized, axis=1, prepend=np.int32(0))
    zigzag = ((differences << 1) ^ (differences >> 31)).astype("<i4")
    planes = np.moveaxis(zigzag[..., None].view(np.uint8), -1, 0).tobytes()
    deflate = zlib.compressobj(strategy=zlib.Z_RLE)
    data = torch.tensor(np.frombuffer(deflate.compress(planes) + deflate.flush(), np.uint8))
    return {"axes": step_size[:, None] * axes, "shape": list(image.shape), "data": data}


def _decode_image(encoded: dict[str, Any]) -> Tensor:
    planes = np.frombuffer(zlib.decompress(encoded["data"].numpy()), np.uint8).reshape(4, -1)
    zigzag = planes.T.copy().view("<i4").reshape(encoded["shape"])
    quantized = ((zigzag >> 1) ^ -(zigzag & 1)).cumsum(1)
    return torch.tensordot(encoded["axes"], torch.from_numpy(quantized).float(), 1)


def _pack_scene(scene: Scene) -> dict[str, Any]:
    source, native = scene.source, scene.native
    steps = OVERSAMPLED_QUANTIZATION_STEPS if scene.kind == "aerial" else QUANTIZATION_STEPS
    images = [source.layers * source.valid, source.valid[None].float()]
    images += [native.pan, native.ms] if native else []
    return {
        "name": scene.name,
        "kind": scene.kind,
        "images": [_encode_image(image, steps) for image in images],
        "native": native and (native.corner, native.ratio, native.blur, tuple(native.basis)),
    }


def _unpack_scene(packed: dict[str, Any]) -> Scene:
    layers, mask, *native_images = map(_decode_image, packed["images"])
    valid = mask[0] > 0.5
    if not native_images:
        return Scene(packed["name"], packed["kind"], SourceImage(layers, valid))
    (pan, ms), (corner, ratio, blur, basis) = native_images, packed["native"]
    geometry = SensorGeometry(Placement(*ratio), blur=blur)
    source = SourceImage(layers[:-1], valid, layers[-1:], geometry)
    native_valid = valid[: ms.shape[1], : ms.shape[2]]
    native = NativePair(pan, ms, native_valid, corner, ratio, blur, SpectralBasis(*basis))
    return Scene(packed["name"], packed["kind"], source, native)
