"""The training loop: seeded rounds of batches, a learning rate schedule, and checkpoints."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import SiupanError
from ..model.weights import SIUPan
from ..runtime.files import translate_write_errors, write_atomically
from ..runtime.torch_state import seed_generators
from .batches import Batch, TrainingDataset, sample_native_batch
from .datasets import PATCHES_PER_SENSOR
from .objectives import Objective, compute_fusion_loss, compute_tem_loss
from .optimizer import MuonAdam

SIMULATIONS_PER_ROUND = 6  # each has a single ratio and band count
BATCH_REUSE_COUNT = 3  # simulating a batch costs about as much as one optimizer step
TEM_STEPS_PER_ROUND, TEM_SCENES_PER_STEP = 10, 5
WARMUP_STEPS = 100
CHECKPOINT_SECONDS = 5


@dataclass(frozen=True)
class TrainingStage:
    """Trains one module until it reaches `steps` or `seconds`."""

    module: str  # "tem" or "fusion"
    learning_rate: float
    steps: float = math.inf
    seconds: float = math.inf
    batch_size: int = 6


@dataclass
class TrainingState:
    """The field names are keys in the checkpoint file."""

    stage: int = 0
    steps: int = 0  # within the stage
    seconds: float = 0.0


def _iterate_round_losses(
    model: SIUPan, stage: TrainingStage, dataset: TrainingDataset, objective: Objective
) -> Iterator[Tensor]:
    """Yield the loss of each step of one round, computed with the weights at that step."""
    device, native_pairs = next(model.parameters()).device, dataset.native_pairs

    def sample_native(batch_size: int) -> Batch:
        index = int(torch.randint(len(native_pairs), ()))
        return sample_native_batch(native_pairs[index], batch_size)

    if stage.module == "tem":
        native_count = TEM_SCENES_PER_STEP if objective.paper_only else min(len(native_pairs), 1)
        for _ in range(TEM_STEPS_PER_ROUND):
            batches = [sample_native(PATCHES_PER_SENSOR) for _ in range(native_count)]
            while len(batches) < TEM_SCENES_PER_STEP:
                batches.append(dataset.sample_reduced_batch(1))
            yield compute_tem_loss(model.tem, [batch.to(device) for batch in batches])
        return
    batches = []
    for _ in range(0 if objective.paper_only else SIMULATIONS_PER_ROUND):
        batches += dataset.sample_reduced_batch(stage.batch_size).split_by_patch()
    batches *= BATCH_REUSE_COUNT
    round_steps = BATCH_REUSE_COUNT * SIMULATIONS_PER_ROUND * PATCHES_PER_SENSOR
    native_count = round(round_steps * objective.native_fraction) if native_pairs else 0
    batches += [sample_native(stage.batch_size) for _ in range(native_count)]
    for index in torch.randperm(len(batches)).tolist():
        yield compute_fusion_loss(model.fusion, batches[index].to(device), objective)


class Trainer:
    """Resumes from `checkpoint_path` if that file exists; it must have the same `signature`."""

    def __init__(
        self, model: SIUPan, stages: Sequence[TrainingStage], checkpoint_path: Path, signature: str
    ) -> None:
        self.model, self.stages = model.requires_grad_(True), stages
        self.checkpoint_path, self.signature = checkpoint_path, signature
        self.optimizers = [MuonAdam(model.get_submodule(stage.module)) for stage in stages]
        self.state = TrainingState()
        if checkpoint_path.exists():
            self._load_checkpoint()

    @property
    def _stage_fraction(self) -> float:
        stage = self.stages[self.state.stage]
        return min(max(self.state.steps / stage.steps, self.state.seconds / stage.seconds), 1)

    def run_stages(
        self,
        dataset: TrainingDataset,
        objective: Objective,
        seed: int,
        report: Callable[[TrainingStage, float, float], None],
    ) -> None:
        """Train to completion, calling `report(stage, stage_fraction, loss)` after each step."""
        state, last_save_time = self.state, time.monotonic()
        device = next(self.model.parameters()).device
        if device.type == "cuda" and torch.cuda.is_bf16_supported(False):
            self.model.fusion.precision = torch.bfloat16
        while self._stage_fraction < 1 or state.stage + 1 < len(self.stages):
            if self._stage_fraction >= 1:
                state.stage, state.steps, state.seconds = state.stage + 1, 0, 0.0
            stage, start_time = self.stages[state.stage], time.monotonic() - state.seconds
            # Reseeding each round makes a resumed run identical to an uninterrupted one.
            entropy = np.random.SeedSequence([seed, state.stage, state.steps])
            seed_generators(int(entropy.generate_state(1)[0]), device)
            self._update_batch_norm_mode()
            for loss in _iterate_round_losses(self.model, stage, dataset, objective):
                factor = min((state.steps + 1) / WARMUP_STEPS, 1, 1.25 * (1 - self._stage_fraction))
                self.optimizers[state.stage].step(loss, stage.learning_rate * factor)
                self._update_batch_norm_mode()
                state.steps, state.seconds = state.steps + 1, time.monotonic() - start_time
                report(stage, self._stage_fraction, float(loss.detach()))
                if self._stage_fraction >= 1:
                    break
            if time.monotonic() - last_save_time > CHECKPOINT_SECONDS:
                self._save_checkpoint()
                last_save_time = time.monotonic()
        self.model.eval().fusion.precision = torch.float32

    def _update_batch_norm_mode(self) -> None:
        """Freeze the statistics after warm-up: a batch has one ratio, so its own are biased."""
        norm = next(m for m in self.model.modules() if isinstance(m, nn.BatchNorm2d))
        self.model.train(int(norm.num_batches_tracked or 0) < 2 * WARMUP_STEPS)

    def _load_checkpoint(self) -> None:
        try:
            checkpoint = torch.load(self.checkpoint_path, "cpu", weights_only=True)
            if checkpoint["signature"] != self.signature:
                raise ValueError("signature mismatch")
            self.model.load_state_dict(checkpoint["model"])
            self.state = TrainingState(**checkpoint["done"])
            for optimizer, saved in zip(self.optimizers, checkpoint["optimisers"], strict=True):
                optimizer.load_state_dict(saved)
        except Exception as error:  # torch.load can raise any exception type for a corrupt file
            raise SiupanError(
                f"The checkpoint '{self.checkpoint_path}' is damaged or from a run with other data "
                "or options; delete it to start again, or choose another output path."
            ) from error

    def _save_checkpoint(self) -> None:
        path = self.checkpoint_path
        checkpoint = {
            "signature": self.signature,
            "model": self.model.state_dict(),
            "optimisers": [optimizer.state_dict() for optimizer in self.optimizers],
            "done": vars(self.state),
        }
        with write_atomically(path) as temp, translate_write_errors(path), temp.open("wb") as file:
            torch.save(checkpoint, file)
