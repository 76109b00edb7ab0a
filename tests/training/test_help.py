"""What `help(fyolo.train)`, `fyolo train --help` and the manual say about the options."""

import pydoc
from pathlib import Path

import pytest

import fyolo
from fyolo.training.options import Options
from fyolo.training.schedule import EPOCH_RANGE, PRETRAINED_EPOCH_RANGE
from tests.cli.runner import run_cli


def test_python_help_lists_every_option():
    text = pydoc.render_doc(fyolo.train, renderer=pydoc.plaintext)
    assert [name for name in Options.model_fields if f"{name}:" not in text] == []


def test_a_misspelled_keyword_is_answered_with_a_keyword():
    with pytest.raises(TypeError, match="Did you mean 'epochs'"):
        fyolo.train("data", epoch=3)


@pytest.mark.parametrize("epoch_range", [EPOCH_RANGE, PRETRAINED_EPOCH_RANGE])
def test_the_command_and_the_manual_state_the_default_epochs(epoch_range):
    manual = (Path(__file__).parents[2] / "docs" / "train.md").read_text()
    for text in (run_cli("train", "--help").stdout, manual):
        assert "{:,} to {:,}".format(*epoch_range) in " ".join(text.split())
