import numpy as np

from fyolo.model import int8_reference, reference
from tests.random_models import make_random_pixels


def make_noise_images(model, count):
    return [make_random_pixels(model, seed) for seed in range(count)]


def collect_min_max(model, images):
    traces = [reference.trace_tensors(model, pixels) for pixels in images]
    return {
        node: np.float32([[reduce(trace[node], (0, 1)) for trace in traces] for reduce in (np.min, np.max)])
        for node in model.graph.live_indices
    }


def compute_last_heads(model, images):
    """Return the last output in fp32 and in INT8, each (images, h, w, c)."""
    return [
        np.stack([implementation.forward(model, pixels)[-1] for pixels in images])
        for implementation in (reference, int8_reference)
    ]


def compute_head_error(model, images):
    exact, rounded = compute_last_heads(model, images)
    return np.linalg.norm(rounded - exact) / np.linalg.norm(exact)
