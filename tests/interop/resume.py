"""resume.py FOLDER RUN...: trains the model in FOLDER/start. Each run is JSON, and leaves FOLDER/NAME.json.

The first run takes three steps, saves to FOLDER/save, and takes three more. The others resume and take those three,
from that save or from what `convert` makes of it for the framework's own loader.
"""

import functools
import importlib
import json
import sys
import warnings
from pathlib import Path

import mapc
import on_cpu
import torch
import transformers
from trainers import ADAM, TRAINERS

folder, runs = Path(sys.argv[1]), [json.loads(run) for run in sys.argv[2:]]
config = transformers.AutoConfig.from_pretrained(folder / "start")


def train(trainer, state):
    losses = []
    for _ in range(3):
        losses.append(trainer.step(torch.randint(16, (6, 13), generator=state["data"])))
        state["step"] += 1
        for group in trainer.optimizer.param_groups:
            group["lr"] = ADAM["lr"] * 0.8 ** state["step"]
    return losses


def run_rank(run):
    trainer = TRAINERS[run["framework"]](config, **run)
    plan, state = trainer.plan, {"step": 0, "data": torch.Generator().manual_seed(0)}
    with warnings.catch_warnings(record=True, action="always", category=mapc.MapcWarning) as caught:
        if run is runs[0]:
            plan.load(trainer.model, folder / "start")
            if hasattr(trainer.optimizer, "reload_model_params"):
                trainer.optimizer.reload_model_params()
            train(trainer, state)
            plan.save(trainer.model, folder / "save", optimizer=trainer.optimizer, state=state)
            if run.get("finish", True):
                plan.finish(folder / "save", timeout=120)
        elif "convert" in run:
            plan.load(trainer.model, folder / "save", state=state)
            for parameter in trainer.model.parameters():
                getattr(parameter, "ds_tensor", parameter).data.zero_()
            trainer.load_natively(folder / run["name"])
        else:
            optimizer = None if run.get("weights_only") else trainer.optimizer
            plan.load(trainer.model, folder / "save", optimizer=optimizer, state=state)
    losses = train(trainer, state)
    if torch.distributed.get_rank() == 0:
        said = [str(warning.message) for warning in caught if warning.category is mapc.MapcWarning]
        (folder / f"{run['name']}.json").write_text(json.dumps({"losses": losses, "warnings": said}))


# Imported once, before the ranks are forked.
for package in {"deepspeed": "deepspeed", "megatron": "megatron.core.models.gpt"}.items():
    if any(run["framework"] == package[0] for run in runs):
        importlib.import_module(package[1])
importlib.import_module(f"transformers.models.{config.model_type}.modeling_{config.model_type}")
for run in runs:
    if "convert" in run:
        mapc.convert(folder / "save", output=folder / run["name"], optimizer=True, sync=False, **run["convert"])
    on_cpu.fork_ranks(run["ranks"], functools.partial(run_rank, run))
