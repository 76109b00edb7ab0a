import numpy as np
import pytest
import torch
from PIL import Image

import fyolo
from fyolo.evaluation import evaluate
from fyolo.model.architectures import ARCHITECTURES, build_architecture
from fyolo.model.architectures.blocks import NetworkBuilder
from fyolo.training.batch import Batch, LabelCoverage
from fyolo.training.dataloader import get_targets
from fyolo.training.device import open_device_context
from fyolo.training.model_init import create_initial_model
from fyolo.training.options import Options
from fyolo.training.train_step import TrainStep
from tests.training.synthetic_dataset import COLORS, CPU, make_shape_samples, make_targets

SIZE = 70, 100
STEPS = 60


@pytest.mark.parametrize(("arch", "loss"), [*((arch, None) for arch in ARCHITECTURES), ("yolo-lite", "region")])
def test_every_architecture_overfits_a_few_images(tmp_path, monkeypatch, arch, loss):
    if arch.startswith("tiny-yolo"):  # the equivalent of cm=0.25; test_architectures checks their true widths
        add_block, add_slice = NetworkBuilder.add_conv_block, NetworkBuilder.slice

        def add_narrow_block(net, x, channels, *arguments, **options):
            return add_block(net, x, channels // 4, *arguments, **options)

        monkeypatch.setattr(NetworkBuilder, "add_conv_block", add_narrow_block)
        monkeypatch.setattr(NetworkBuilder, "slice", lambda net, x, start, end: add_slice(net, x, start // 4, end // 4))
    samples, names = make_shape_samples(tmp_path, train=4, size_hw=SIZE), tuple(COLORS)
    options = Options(data=tmp_path, arch=arch, loss=loss, imgsz=SIZE, cm=0.25 if "mobilenet" in arch else None)
    model = create_initial_model(options, None, names, samples).model
    pixels = torch.from_numpy(np.stack([Image.open(sample.path) for sample in samples]))
    rows = [get_targets(sample, SIZE, "stretch")[0] for sample in samples]
    targets = make_targets(*((image, row[4], *row[:4]) for image, row in enumerate(rows)))

    with open_device_context("cpu", 1, None) as context:
        train_step = TrainStep(model, context, loss)
        batch = Batch((pixels.permute(0, 3, 1, 2) / 255).to(context.dtype), targets)
        for step in range(STEPS):
            train_step.step(batch, 0.01 * (1 - step / STEPS) ** 2, step + 1)
    assert evaluate(fyolo.load(train_step.get_ema_model()), samples, names).map50 > 0.95


def test_the_compiled_forward_pass_is_one_graph_for_any_box_count():
    model, images = build_architecture("m3", 2, 64, cm=0.25), torch.rand(2, 3, 64, 64)
    coverage = LabelCoverage(torch.full((2, 2), 0.5), torch.ones(2, 4, 2, dtype=torch.bool))
    eager, compiled, graphs = TrainStep(model, CPU), TrainStep(model, CPU), []
    compiled.compile_forward(lambda graph, _: graphs.append(graph) or graph.forward)
    for box_count in (3, 0, 5):
        targets = make_targets(*[(i % 2, 1, 0.1 * i, 0.2, 0.3 + 0.1 * i, 0.7) for i in range(box_count)])
        batch = Batch(images, targets._replace(coverage=coverage))
        torch.testing.assert_close(compiled.compute_losses(batch), eager.compute_losses(batch), rtol=1e-3, atol=1e-4)
    assert len(graphs) == 1
