"""What the judges share. Each runs in its framework's environment, and takes folders from `test_other_trainers.py`.

A folder has the Hugging Face model `original`, mapc's conversion `written`, and `tokens.pt`. The framework loads
`written`, gives its logits as `logits.pt`, and saves the model with its own code as `saved`.
"""

import sys
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from torch import Tensor

Config = transformers.PretrainedConfig


def run_jobs(judge: Callable[[Path, Config, Tensor], Tensor]) -> None:
    for job in map(Path, sys.argv[1:]):
        print(job.name, file=sys.stderr)
        (job / "saved").mkdir()
        with torch.no_grad():
            logits = judge(
                job, transformers.AutoConfig.from_pretrained(job / "original"), torch.load(job / "tokens.pt")
            )
        torch.save(logits, job / "logits.pt")
