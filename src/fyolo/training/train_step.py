"""One optimization step, and all state that it updates."""

import importlib.util
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from fyolo.compiler.vector_ops import next_power_of_two
from fyolo.model.model import Model
from fyolo.training.batch import Batch
from fyolo.training.device import DeviceContext
from fyolo.training.losses import choose_loss
from fyolo.training.losses.candidates import Candidates
from fyolo.training.losses.task_aligned import task_aligned_loss
from fyolo.training.module import GraphModule, replace_weights
from fyolo.training.optimizer import Optimizer

EMA_SPAN = 0.05  # the moving average covers about this fraction of the steps so far
MAX_COMPILED_SHAPES = 64


class TrainStep:
    def __init__(
        self,
        model: Model,
        context: DeviceContext,
        loss_name: str | None = None,
        *,
        keep_zeros: bool = False,
        layerwise_lr_decay: bool = False,
    ) -> None:
        self.model, self.context = model, context
        self.loss = choose_loss(model, loss_name)
        self._get_candidates = cache(lambda *size_hw: Candidates(replace(model, imgsz=size_hw), context.device))
        self.module = GraphModule(model).to(context.device)
        self.network: torch.nn.Module = self.module
        if context.world_size > 1:
            self.network = DistributedDataParallel(self.module, find_unused_parameters=True)
        self.optimizer = Optimizer(self.module, layerwise_lr_decay)
        self.weights = self.module.tensors
        self.ema = {name: tensor.clone() for name, tensor in self.weights.items()}
        self.masks = {name: w != 0 for name, w in self.weights.items() if keep_zeros and name.endswith("weight")}
        self._compiled_forward: Callable[[Batch, Candidates], Tensor] | None = None
        self._target_capacity = 0

    @property
    def state(self) -> dict[str, Tensor]:
        """The live tensors that a checkpoint must contain."""
        groups = {"weights": self.weights, "average": self.ema, "optimiser": self.optimizer.tensors}
        return {f"{prefix}.{name}": tensor for prefix, tensors in groups.items() for name, tensor in tensors.items()}

    @property
    def can_compile(self) -> bool:
        """Only the task-aligned loss has the static shapes that a CUDA graph requires."""
        is_single_gpu = self.context.is_cuda and self.context.world_size == 1
        return is_single_gpu and self.loss is task_aligned_loss and importlib.util.find_spec("triton") is not None

    def compile_forward(self, backend: str | Callable[..., Any] = "inductor") -> None:
        """Fuse the network and the loss, and replay them as CUDA graphs. Each new input size is compiled again."""
        torch._dynamo.config.recompile_limit = MAX_COMPILED_SHAPES
        mode = "reduce-overhead" if self.context.is_cuda else None
        self._compiled_forward = torch.compile(self._run_forward, dynamic=False, backend=backend, mode=mode)

    def get_ema_model(self) -> Model:
        return replace_weights(self.model, self.ema)

    def compute_losses(self, batch: Batch) -> Tensor:
        candidates = self._get_candidates(*batch.images.shape[2:])
        if self._compiled_forward is None:
            return self._run_forward(batch, candidates)
        if (target_count := len(batch.targets.xyxy)) >= self._target_capacity:  # each new capacity is compiled again
            self._target_capacity = next_power_of_two(target_count * 3 // 2 + 1)
        torch.compiler.cudagraph_mark_step_begin()
        padded = batch._replace(targets=batch.targets.pad_to(self._target_capacity))
        return self._compiled_forward(padded, candidates).clone()

    def step(self, batch: Batch, learning_rate: float, step_count: int) -> Tensor:
        """Train on `batch`, and return its loss terms. `step_count` includes this step."""
        terms = self.compute_losses(batch)
        terms.sum().backward()
        self.optimizer.step(learning_rate, step_count)
        for name, mask in self.masks.items():
            self.weights[name].mul_(mask)
        torch._foreach_lerp_(list(self.ema.values()), list(self.weights.values()), 1 / (1 + EMA_SPAN * step_count))
        return terms.detach()

    def _run_forward(self, batch: Batch, candidates: Candidates) -> Tensor:
        return torch.stack(self.loss(candidates, candidates.decode_outputs(self.network(batch.images)), batch.targets))
