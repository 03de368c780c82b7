"""The options of a run, and the family that it is about."""

import argparse
import json
import sys
from pathlib import Path

import torch

sys.path.append(str(Path(__file__).parents[1]))

from families import FAMILIES  # noqa: E402
from families.family import LENGTH, Config, Family, read_tensors, with_changes  # noqa: E402

Options = argparse.Namespace
__all__ = ["FAMILIES", "LENGTH", "Options", "config_of", "family_of", "read_tensors", "write_original"]


def family_of(o: Options) -> Family:
    return FAMILIES[json.loads((o.hf / "config.json").read_text())["model_type"]]


def config_of(o: Options) -> Config:
    return family_of(o).read_config(o.hf)


def write_original(o: Options) -> None:
    """A tiny Hugging Face model with random values."""
    torch.manual_seed(o.seed)
    family = FAMILIES[o.family]
    changes = {key: json.loads(value) for key, value in (setting.split("=", 1) for setting in o.set)}
    family.save(o.hf, with_changes(family.tiny, changes))
