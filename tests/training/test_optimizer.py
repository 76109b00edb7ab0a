import pytest
import torch

from fyolo.model.architectures import build_architecture
from fyolo.training import optimizer
from fyolo.training.module import GraphModule
from fyolo.training.schedule import Schedule


def orthogonalize_matrix(matrix):
    return optimizer.compute_whitening((matrix @ matrix.T)[None])[0] @ matrix


@pytest.mark.parametrize("shape", [(16, 27), (16, 64)])
def test_orthogonalization_approximates_the_polar_factor(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    assert torch.linalg.matrix_norm(orthogonalize_matrix(matrix) - left @ right, 2) < 0.35


def test_orthogonalization_is_bounded_for_a_rank_one_matrix():
    column, row = torch.randn(2, 256, generator=torch.Generator().manual_seed(0))
    singular_values = torch.linalg.svdvals(orthogonalize_matrix(torch.outer(column, row)))
    assert 0.6 < singular_values[0] < 1.3
    assert singular_values[1] < 0.01


def test_each_dense_filter_steps_along_its_own_polar_factor():
    torch.manual_seed(0)
    module = GraphModule(build_architecture("m3", 1, cm=0.25))
    actual = optimizer.Optimizer(module)
    before = {name: parameter.detach().clone() for name, parameter in actual.parameters.items()}
    gradients = {name: torch.randn_like(parameter) for name, parameter in before.items()}
    for name, parameter in actual.parameters.items():
        parameter.grad = gradients[name].clone()
    actual.step(0.1, 1)
    for name in actual.parameters.keys() - actual.exp_avg_sq.keys():
        left, _, right = torch.linalg.svd(gradients[name].flatten(1), full_matrices=False)
        step = (before[name] * (1 - 0.1 * optimizer.WEIGHT_DECAY) - actual.parameters[name].detach()).flatten(1)
        expected = 0.1 * max(1, step.shape[0] / step.shape[1]) ** 0.5 * left @ right
        assert torch.linalg.matrix_norm(step - expected) < 0.35 * torch.linalg.matrix_norm(expected)


@pytest.mark.parametrize(("name", "decay"), [("2.weight", optimizer.WEIGHT_DECAY), ("1.bias", 0)])
def test_depthwise_filters_and_biases_step_as_under_torchs_adamw(name, decay):
    torch.manual_seed(0)
    module = GraphModule(build_architecture("m1", 1))
    actual, parameter = optimizer.Optimizer(module), module.layers.get_parameter(name)
    expected = torch.nn.Parameter(parameter.detach().clone())
    betas, lr_scale = (optimizer.MOMENTUM, optimizer.ADAM_BETA2), optimizer.ADAM_LR_SCALE
    adamw = torch.optim.AdamW([expected], 0.1 * lr_scale, betas, weight_decay=decay / lr_scale)
    for step_count in range(1, 6):
        expected.grad = torch.randn_like(expected)
        parameter.grad = expected.grad.clone()
        actual.step(0.1, step_count)
        adamw.step()
    torch.testing.assert_close(parameter, expected)


def test_the_schedule_ends_with_whichever_budget_is_used_up_first():
    schedule = Schedule(epochs=100, seconds=60, steps_per_epoch=10, peak_learning_rate=1, patience=None)
    assert [schedule.get_progress(*elapsed) for elapsed in [(500, 6), (100, 30), (100, 90)]] == [0.5, 0.5, 1]
    rates = [schedule.get_learning_rate(step, step / 1000) for step in range(1000)]
    assert max(rates[0], rates[-1]) < 0.03
    assert rates[100] == max(rates) == 1
