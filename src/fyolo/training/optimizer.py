"""Muon for dense filters, and AdamW for all other parameters.

Muon (Jordan et al., 2024) steps along the orthogonal matrix that is nearest to the momentum, so that rare directions
train as fast as common ones. It costs a few small matrix products per step, and small networks need far fewer steps.
"""

import math
from collections import defaultdict
from functools import reduce

import torch
from torch import Tensor

from fyolo.training.module import GraphModule

MOMENTUM = 0.9
ADAM_BETA2 = 0.99
ADAM_EPSILON = 1e-8
ADAM_LR_SCALE = 0.4  # relative to Muon's learning rate
WEIGHT_DECAY = 0.05
FIRST_LAYER_LR_SCALE = 0.02  # with layerwise decay; the scale rises geometrically to 1 at the last layer
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_ITERATIONS = 5
MAX_RANK = 256  # larger matrices are orthogonalized in blocks of rows, or that would outlast their backward pass


class Optimizer:
    """Its state is `tensors` and the step count, which the caller tracks.

    Updates are applied to lists of tensors, and to batches of matrices of equal rank, to launch few kernels on a GPU.
    """

    def __init__(self, module: GraphModule, layerwise_lr_decay: bool = False) -> None:
        self.parameters: dict[str, Tensor] = dict(module.layers.named_parameters())
        depths = {name: int(name.partition(".")[0]) / len(module.model.graph) for name in self.parameters}
        base = FIRST_LAYER_LR_SCALE if layerwise_lr_decay else 1.0
        self.lr_scales = {name: base ** (1 - depth) for name, depth in depths.items()}
        heads = set(module.model.graph.output_indices)
        dense = {f"{i}.weight" for i, conv in module.model.iter_convs() if conv.groups == 1 and i not in heads}
        self.exp_avg = {name: torch.zeros_like(tensor) for name, tensor in self.parameters.items()}
        self.exp_avg_sq = {name: torch.zeros_like(t) for name, t in self.parameters.items() if name not in dense}

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The state, under its names in a checkpoint."""
        groups = {"momentum": self.exp_avg, "squares": self.exp_avg_sq}
        return {f"{prefix}.{name}": tensor for prefix, tensors in groups.items() for name, tensor in tensors.items()}

    @torch.no_grad()
    def step(self, learning_rate: float, step_count: int) -> None:
        """Apply and clear the gradients. `step_count` includes this step."""
        gradients = {name: tensor.grad for name, tensor in self.parameters.items() if tensor.grad is not None}
        rates = {name: learning_rate * self.lr_scales[name] for name in gradients}
        torch._foreach_lerp_([self.exp_avg[name] for name in gradients], list(gradients.values()), 1 - MOMENTUM)
        if decayed := [name for name in gradients if name.endswith("weight")]:
            factors = [1 - rates[name] * WEIGHT_DECAY for name in decayed]
            torch._foreach_mul_([self.parameters[name] for name in decayed], factors)
        self._apply_adam({name: g for name, g in gradients.items() if name in self.exp_avg_sq}, rates, step_count)
        self._apply_muon({name: g for name, g in gradients.items() if name not in self.exp_avg_sq}, rates)
        for name in gradients:
            self.parameters[name].grad = None

    def _apply_adam(self, gradients: dict[str, Tensor], rates: dict[str, float], step_count: int) -> None:
        parameters, exp_avg, exp_avg_sq = (
            [tensors[name] for name in gradients] for tensors in (self.parameters, self.exp_avg, self.exp_avg_sq)
        )
        values = list(gradients.values())
        torch._foreach_lerp_(exp_avg_sq, torch._foreach_mul(values, values), 1 - ADAM_BETA2)
        denominators = torch._foreach_sqrt(exp_avg_sq)
        torch._foreach_add_(denominators, ADAM_EPSILON)
        bias_correction = math.sqrt(1 - ADAM_BETA2**step_count) / (1 - MOMENTUM**step_count)
        step_sizes = [-rates[name] * ADAM_LR_SCALE * bias_correction for name in gradients]
        torch._foreach_addcdiv_(parameters, exp_avg, denominators, step_sizes)

    def _apply_muon(self, gradients: dict[str, Tensor], rates: dict[str, float]) -> None:
        if not gradients:
            return
        torch._foreach_lerp_(list(gradients.values()), [self.exp_avg[name] for name in gradients], MOMENTUM)  # Nesterov
        # Each channels-last weight is viewed as a wide matrix, and split into blocks of rows.
        blocks_by_rank: dict[int, list[tuple[Tensor, Tensor, float]]] = defaultdict(list)
        for name, gradient in gradients.items():
            weight, update = (each.permute(0, 2, 3, 1) for each in (self.parameters[name], gradient))
            weight, update = weight.view(len(weight), -1), update.flatten(1)
            aspect_ratio = weight.shape[0] / weight.shape[1]
            if aspect_ratio > 1:
                weight, update = weight.T, update.T
            step_size, block_count = rates[name] * math.sqrt(max(1, aspect_ratio)), math.ceil(len(weight) / MAX_RANK)
            for weight_block, block in zip(weight.chunk(block_count), update.chunk(block_count), strict=True):
                blocks_by_rank[len(block)].append((weight_block, block, step_size))
        for blocks in blocks_by_rank.values():
            factors = compute_whitening(torch.stack([block @ block.T for _, block, _ in blocks]))
            for (weight_block, block, step_size), factor in zip(blocks, factors, strict=True):
                weight_block.addmm_(factor, block, alpha=-step_size)


def compute_whitening(grams: Tensor) -> Tensor:
    """For each `x @ x.T` in `grams`, return the square `factor` for which `factor @ x` has singular values near 1.

    Each Newton-Schulz iteration multiplies x by a polynomial of its Gram matrix. Composing these factors is cheaper
    than applying each to a wide x, and matrices of different widths share a batch. It is not stable below float32.
    """
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    squared_norms = grams.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + 1e-24
    grams, factors = grams / squared_norms, []
    for iteration in range(NEWTON_SCHULZ_ITERATIONS):
        factor = torch.baddbmm(grams, grams, grams, beta=b, alpha=c)
        factor.diagonal(dim1=1, dim2=2).add_(a)
        factors.append(factor)
        if iteration < NEWTON_SCHULZ_ITERATIONS - 1:
            grams = factor @ grams @ factor
    return reduce(torch.bmm, reversed(factors)).mul_(squared_norms.rsqrt())
