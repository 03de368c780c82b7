"""fields.py OUT: writes the names of all of Megatron's and Megatron-Bridge's options to OUT, as a JSON list."""

import dataclasses
import json
import sys
from pathlib import Path
from unittest import mock

from without_gpu import import_megatron


def fields() -> set[str]:
    from megatron.bridge.models.gpt_provider import GPTModelProvider
    from megatron.bridge.models.mla_provider import MLAModelProvider
    from megatron.core.transformer.transformer_config import MLATransformerConfig
    from megatron.training.arguments import parse_args

    with mock.patch("sys.argv", ["pretrain"]):
        names = set(vars(parse_args()))
    for kind in (MLATransformerConfig, GPTModelProvider, MLAModelProvider):
        names |= {field.name for field in dataclasses.fields(kind)}
    return names


import_megatron()
Path(sys.argv[1]).write_text(json.dumps(sorted(fields())))
