"""Loading and saving weights: safetensors files whose metadata has the version and architecture."""

import json
from copy import deepcopy
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from ..errors import SiupanError
from ..options import ShiftOptions
from .basis import COMPONENT_COUNT
from .cells import CELL_SIZE
from .conditioning import LOG_SCALE_OFFSET, SCENE_FEATURE_COUNT
from .heads import RESIDUAL_FEATURE_INDEX, ErrorHead
from .motion import MotionHead
from .network import FusionNetwork
from .tem import TEM
from .unet import FusionConfig

FORMAT_VERSION = 3
MAX_WIDTH, MAX_DEPTH = 512, 8  # bound the memory and time that a corrupt header can cost


class SIUPan(nn.Module):
    def __init__(self, config: FusionConfig) -> None:
        super().__init__()
        self.tem, self.fusion = TEM(), FusionNetwork(config)
        self.motion = MotionHead(config.motion_width) if config.motion_width else None
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def copy_motion_head(self, head: MotionHead) -> None:
        """A head serves any fusion network, because it corrects that network's input."""
        self.motion = deepcopy(head)
        self.fusion.config = replace(self.fusion.config, motion_width=head.embed.out_channels)


def get_bundled_weights_path() -> Path:
    """The `weights` directory is inside the package in a wheel, and next to it in the plugin."""
    package = Path(__file__).parents[1]
    directory = package if (package / "weights").is_dir() else package.parent
    return directory / "weights" / "siupan.safetensors"


def get_weights_path(options: ShiftOptions) -> Path:
    return get_bundled_weights_path() if options.weights is None else Path(options.weights)


def load_model(options: ShiftOptions) -> SIUPan:
    """Return the model on the CPU. It is cached until the weights file changes."""
    path = get_weights_path(options)
    signature = (path.stat().st_mtime_ns, path.stat().st_size) if path.is_file() else None
    return _load_cached_model(path.absolute(), signature)


@lru_cache(maxsize=1)
def _load_cached_model(path: Path, signature: object) -> SIUPan:
    return load_weights(path)


def serialize_weights(model: SIUPan) -> bytes:
    header = {"format": FORMAT_VERSION, "config": asdict(model.fusion.config)}
    tensors = {name: value.cpu().contiguous() for name, value in model.state_dict().items()}
    return save(tensors, {"siupan": json.dumps(header)})


def load_weights(path: Path) -> SIUPan:
    hint = "use the bundled weights or a file written by `siupan train`."
    try:
        with safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["siupan"])
            if (version := header["format"]) > FORMAT_VERSION:
                raise SiupanError(
                    f"The weights '{path}' have format {version}, from a newer SIUPan; upgrade it."
                )
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        fields = header["config"] | ({"motion_width": 0} if version < 3 else {})
        config = _parse_config(fields)
        if version == 1:
            config = _migrate_format_1(config, tensors)
        elif missing := asdict(config).keys() - fields.keys():
            raise ValueError(f"missing configuration fields {sorted(missing)}")
        with torch.random.fork_rng([]):  # initialization must not advance the caller's generator
            model = SIUPan(config)
        model.load_state_dict(tensors)
        if not all(value.isfinite().all() for value in tensors.values()):
            raise ValueError("non-finite values")
    except OSError as error:
        raise SiupanError(f"The weights '{path}' cannot be opened; {hint}") from error
    except (SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
        reason = str(error).partition("\n")[0].rstrip(":.")
        raise SiupanError(
            f"The weights '{path}' are damaged or not in SIUPan's format "
            f"({type(error).__name__}: {reason}); {hint}"
        ) from error
    return model.eval().requires_grad_(False)


def _parse_config(fields: dict[str, Any]) -> FusionConfig:
    config = FusionConfig(**fields)
    widths = config.fine_width, config.coarse_width
    depths = config.encoder_blocks, config.middle_blocks, config.decoder_blocks
    if not (
        all(width in range(2, MAX_WIDTH + 1, 2) for width in widths)
        and all(depth in range(MAX_DEPTH + 1) for depth in depths)
        and config.motion_width in range(MAX_WIDTH + 1)
        and -1 <= config.least_doubt <= 0
        and config.state_side in (1, 2, CELL_SIZE)
    ):
        raise ValueError(f"configuration out of range: {fields}")
    return config


def _migrate_format_1(config: FusionConfig, tensors: dict[str, Tensor]) -> FusionConfig:
    """Convert `tensors` in place to a network that computes the same features."""
    for block in (f"fusion.unet.{name}" for name in ("encode", "middle", "decode")):
        kernel = tensors.pop(f"{block}.conv.weight")
        tensors[f"{block}.0.early"] = tensors[f"{block}.0.late"] = kernel
        for name in ("weight", "bias"):
            bias = tensors.pop(f"{block}.to_bias.{name}")
            tensors[f"{block}.0.film_head.{name}"] = torch.cat([torch.zeros_like(bias), bias])
    for name in ("fusion.unet.from_state.weight", "fusion.unet.up.weight"):
        tensors[name] = tensors[name][..., None, None]
    patterns = tensors.pop("fusion.readout.free_head.weight")
    factors = tensors.pop("fusion.readout.factor_head.weight")
    tensors["fusion.readout.gain_head.weight"] = factors[: COMPONENT_COUNT + 2, :, None, None]
    tensors["fusion.readout.pattern_head"] = torch.cat([patterns, factors[COMPONENT_COUNT + 2 :]])
    # An untrained ErrorHead predicts an error that is proportional to the local contrast.
    tensors |= ErrorHead(config.fine_width).state_dict(prefix="fusion.error.")
    tensors |= _build_format_1_gate(config.fine_width)
    return replace(
        config, state_side=CELL_SIZE, outer_blocks_once=False, least_doubt=0.0, doubts_x_0=True
    )


def _build_format_1_gate(width: int) -> dict[str, Tensor]:
    """Return fixed weights for the ResidualGateHead, which format 1 lacks.

    They give the Wiener attenuation a / (a + scale²) for each component, where the artifact
    variance a is log-linear in the scene features. The coefficients were fitted by simulation.
    """
    count, first = COMPONENT_COUNT, RESIDUAL_FEATURE_INDEX
    weight, bias = torch.zeros(count + 1, SCENE_FEATURE_COUNT + 1), torch.full((count + 1,), -4.8)
    weight[:, :first], weight[:, first] = 0.5, 4.8  # log a per unit of blur and of log residual
    weight[0, -1], weight[1:, -1] = -6.7, -4.6  # and of the residual beyond MAX_ARTIFACT_FEATURE
    weight[:count, first : first + count] -= 2 * torch.eye(count)  # divides by scale²
    bias[:count] += 2 * LOG_SCALE_OFFSET
    bias[count] -= 2 * -4.9  # the log scale of the spectra outside the components' span
    bias[0] += 3.2  # the PAN measures brightness more accurately than the MS
    return {
        "fusion.doubt.local_head.weight": torch.zeros(count + 1, width, 1, 1),
        "fusion.doubt.scene_head.weight": weight,
        "fusion.doubt.scene_head.bias": bias,
    }
