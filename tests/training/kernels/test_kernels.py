import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from fyolo.model.graph import Window
from fyolo.model.ops import BATCH_NORM_EPSILON
from fyolo.training.kernels import base
from fyolo.training.kernels.batch_norm import FUSED_ACTIVATIONS, BatchNormActivation
from fyolo.training.kernels.depthwise import MAX_FILTER_SIZE, DepthwiseConv
from fyolo.training.kernels.pointwise import MatMul, PointwiseConv
from fyolo.training.module import apply_activation

sides = st.integers(1, 30)
channel_counts = st.sampled_from([1, 3, 8, 16, 21, 40, 100])


def create_inputs(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]


def compute_with_gradients(function, inputs, thread_count=1):
    torch.set_num_threads(thread_count)
    output = function(*inputs)
    [gradient] = create_inputs((1, *output.shape))
    return output, *torch.autograd.grad(output, inputs, gradient[0].flip(1).to(output.dtype))


def assert_matches_float64(function, reference, inputs):
    actual = compute_with_gradients(function, inputs)
    expected = compute_with_gradients(reference, [tensor.double() for tensor in inputs])
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-4, check_dtype=False)
    torch.testing.assert_close(compute_with_gradients(function, inputs, thread_count=3), actual, atol=0, rtol=0)


@settings(max_examples=25)
@given(sides, sides, channel_counts, channel_counts)
def test_pointwise_conv_matches_torch(height, width, in_channels, out_channels):
    inputs = create_inputs((3, in_channels, height, width), (out_channels, in_channels, 1, 1))
    assert_matches_float64(PointwiseConv.apply, functional.conv2d, inputs)


@settings(max_examples=40)
@given(st.integers(1, MAX_FILTER_SIZE), st.integers(1, 3), channel_counts, st.data())
def test_depthwise_conv_matches_torch(size, stride, channel_count, data):
    pad_begin, pad_end = data.draw(st.tuples(*[st.integers(0, size - 1)] * 2))
    height, width = data.draw(st.tuples(*[st.integers(max(1, size - pad_begin - pad_end), 40)] * 2))

    def reference(x, weight):
        return functional.conv2d(functional.pad(x, (pad_begin, pad_end) * 2), weight, None, stride, groups=len(weight))

    window = Window(size, stride, pad_begin, pad_end)
    inputs = create_inputs((2, channel_count, height, width), (channel_count, 1, size, size))
    assert_matches_float64(lambda x, weight: DepthwiseConv.apply(x, weight, window), reference, inputs)


@settings(max_examples=25)
@given(sides, sides, channel_counts, st.sampled_from(FUSED_ACTIVATIONS))
def test_batch_norm_matches_torch(height, width, channel_count, activation):
    statistics, expected_statistics = torch.ones(2, channel_count), torch.ones(2, channel_count).double()

    def function(x, scale, bias):
        return BatchNormActivation.apply(x, 4 * scale, bias, *statistics.fill_(1), 0.2, activation)

    def reference(x, scale, bias):
        x = functional.batch_norm(x, *expected_statistics, 4 * scale, bias, True, 0.2, BATCH_NORM_EPSILON)
        return apply_activation(x, activation)

    inputs = create_inputs((5, channel_count, height, width), (channel_count,), (channel_count,))
    assert_matches_float64(function, reference, inputs)
    torch.testing.assert_close(statistics, expected_statistics.float())


def test_batch_norm_variance_is_accurate_under_a_large_mean():
    [x] = create_inputs((4, 8, 16, 16))
    output = BatchNormActivation.apply(x + 1e4, torch.ones(8), torch.zeros(8), *torch.ones(2, 8), 0.2, "linear")
    torch.testing.assert_close(output.std((0, 2, 3)), torch.ones(8), atol=2e-3, rtol=0)


def test_launch_rejects_a_strided_tensor():
    with pytest.raises(TypeError, match="contiguous"):
        MatMul(2, 2, 2).launch(torch.ones(2, 2), torch.ones(2, 2).T, torch.ones(2, 2))


def test_python_threads_give_the_result_of_openmp(monkeypatch):
    inputs = create_inputs((3, 8, 20, 20), (16, 8, 1, 1))
    expected = compute_with_gradients(PointwiseConv.apply, inputs, thread_count=2)
    monkeypatch.setattr(base, "_get_thread_pool", lambda: base.PYTHON_THREAD_POOL)
    torch.testing.assert_close(compute_with_gradients(PointwiseConv.apply, inputs, 2), expected, atol=0, rtol=0)
