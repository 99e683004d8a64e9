"""Training of several modules side by side, each with its own CUDA stream and CUDA graphs."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from tqdm import trange

from siupan_core.runtime.devices import set_tf32_mode
from siupan_core.runtime.files import write_atomically
from siupan_core.training.batches import sample_choice
from siupan_core.training.optimizer import MuonAdam

StepKind = TypeVar("StepKind", bound=Hashable)  # determines the operations and shapes of a step

WARMUP_STEPS = 200
DECAY_FRACTION = 0.7  # the learning rate falls linearly to 0 over this last part of the run
CHECKPOINT_COUNT = 10


class GraphTrainer(Generic[StepKind]):
    """Minimizes `compute_loss`, which samples its own batch and must not read device values."""

    def __init__(
        self,
        module: nn.Module,
        compute_loss: Callable[[StepKind], Tensor],
        kind_weights: Mapping[StepKind, float],
        learning_rate: float,
        steps_per_round: int,
    ) -> None:
        self.module, self.optimizer = module.requires_grad_(True), MuonAdam(module)
        self._compute_loss, self._kind_weights = compute_loss, kind_weights
        self._learning_rate, self._steps_per_round = learning_rate, steps_per_round
        self.stream = torch.cuda.Stream() if self.optimizer.learning_rate.is_cuda else None
        self._graphs: dict[StepKind, torch.cuda.CUDAGraph] = {}

    def capture_graphs(self) -> None:
        """Capture on the trainer's stream: concurrent graphs must not share a cuBLAS workspace."""
        memory_pool = torch.cuda.graph_pool_handle()
        torch.cuda.synchronize()
        for kind in self._kind_weights:
            with self._use_stream():  # allocates the optimizer's state and the cached filters
                self.optimizer.step(self._compute_loss(kind), learning_rate=0)
            self._graphs[kind] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graphs[kind], memory_pool, self.stream):
                self.optimizer.step(self._compute_loss(kind))

    def run_round(self, round_index: int, round_count: int) -> None:
        step_count, first = round_count * self._steps_per_round, round_index * self._steps_per_round
        for step in range(first, first + self._steps_per_round):
            factor = min((step + 1) / WARMUP_STEPS, 1, (1 - step / step_count) / DECAY_FRACTION)
            kind = sample_choice(self._kind_weights)
            with self._use_stream():
                self.optimizer.learning_rate.fill_(self._learning_rate * factor)
                if self._graphs:
                    self._graphs[kind].replay()
                else:
                    self.optimizer.step(self._compute_loss(kind))

    def _use_stream(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self.stream) if self.stream else nullcontext()


def run_trainers(
    trainers: Sequence[GraphTrainer[Any]],
    simulate_samples: Callable[[], Callable[[], None]],
    round_count: int,
    checkpoint_path: Path,
    seed: int,
) -> None:
    """Train for `round_count` rounds, resuming from `checkpoint_path` if it exists.

    `simulate_samples` runs while the GPU executes a round. The function that it returns inserts the
    samples into the pool, and runs after the round.
    """
    first_round, parts = 0, [part for t in trainers for part in (t.module, t.optimizer)]
    if checkpoint_path.exists():
        first_round, states = torch.load(checkpoint_path, "cpu", weights_only=True)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)
    streams = [trainer.stream for trainer in trainers if trainer.stream]
    with set_tf32_mode(True):  # the simulation stays in full precision
        for trainer in trainers if streams else ():
            trainer.capture_graphs()
    for round_index in trange(first_round, round_count, mininterval=15, smoothing=0):
        torch.manual_seed(seed + 1 + round_index)
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        for trainer in trainers:
            trainer.run_round(round_index, round_count)
        insert_samples = simulate_samples()
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)
        insert_samples()
        if (round_index + 1) % max(round_count // CHECKPOINT_COUNT, 1) == 0:
            with write_atomically(checkpoint_path) as path:
                torch.save((round_index + 1, [part.state_dict() for part in parts]), path)
