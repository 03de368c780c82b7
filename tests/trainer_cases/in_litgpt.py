"""LitGPT, which builds its model from the `model_config.yaml` that mapc wrote. See `jobs.py`."""

from pathlib import Path

import litgpt
import torch
from jobs import Config, run_jobs
from litgpt.utils import check_valid_checkpoint_dir, incremental_save, lazy_load, save_config
from torch import Tensor


def judge(job: Path, _: Config, tokens: Tensor) -> Tensor:
    check_valid_checkpoint_dir(job / "written", raise_error=True, ignore_tokenizer_files=True)
    model = litgpt.GPT(litgpt.Config.from_checkpoint(job / "written")).eval()
    model.load_state_dict(lazy_load(job / "written/lit_model.pth"))

    save_config(model.config, job / "saved")
    if model.config.norm_qk:
        # As its converter saves.
        with incremental_save(job / "saved/lit_model.pth") as saver:
            saver.save({name: saver.store_early(tensor) for name, tensor in model.state_dict().items()})
    else:
        # As its training scripts save.
        torch.save({"model": model.state_dict(), "iter_num": 1, "step_count": 1}, job / "saved/lit_model.pth")
    return model(tokens)


if __name__ == "__main__":
    run_jobs(judge)
