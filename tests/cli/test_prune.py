import pytest

from fyolo.model.architectures import build_architecture
from fyolo.model.file import load_model, save_model
from tests.cli.runner import run_cli
from tests.random_models import randomize_weights
from tests.training.synthetic_dataset import write_shapes


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(model := randomize_weights(build_architecture("m1", 2, 64, cm=0.5)), "m.safetensors")
    return model


def run_prune(*arguments):
    return run_cli("prune", "--model", "m.safetensors", "--out", "p.safetensors", "--names", "red,green", *arguments)


def test_halves_the_macs_by_default(model):
    assert "--data" in run_prune().stderr
    assert 0.4 < load_model("p.safetensors").macs / model.macs <= 0.5


def test_fine_tuning_keeps_the_zeros(model, tmp_path):
    result = run_prune("--sparsity", 0.5, "--data", write_shapes(tmp_path / "data"), "--epochs", 2, "--threads", 1)
    assert [line.split()[0] for line in result.stdout.splitlines()] == ["model", "before", "pruned", "fine-tuned"]
    before, after = model.weights["3.weight"], load_model("p.safetensors").weights["3.weight"]
    assert (after == 0).mean() == 0.5
    assert (after != before).mean() > 0.9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--macs", 0.5, "--sparsity", 0.5], "Choose one"),
        (["--epochs", 5], "--data"),
        (["--out", "m.safetensors"], "lost"),
    ],
)
def test_invalid_options_are_rejected(model, arguments, message):
    result = run_prune(*arguments)
    assert (result.exit_code, message in result.stderr) == (1, True)
