"""Makes corpus cases with the real Megatron on the CPU, checks a checkpoint by running it, or proves a map.

    cases.py make  CASE_DIR FAMILY --tp 2 --ep 2 --etp 1 [--set hidden_size=48] ...
    cases.py check CKPT_DIR HF_DIR --tp 2 --ep 2 --etp 1 ...
    cases.py prove FAMILY --tp 2 --ep 2 --etp 1 [--set hidden_size=48] ...
    cases.py batch FILE     # a command on each line, since importing takes half a minute

Run it in the environment of `scripts/environment megatron`, with OMP_NUM_THREADS=1, since a pool of threads does
not survive a fork. verl's writer also needs verl 0.9.1, and qwen2_moe needs
mbridge 0.15.1.

`make` draws a random Hugging Face model, has Megatron-Bridge convert it, has the chosen writer save it, and runs
`check`. `check` loads a folder into a fresh float32 model. It compares the logits with transformers', and Bridge's
export with HF_DIR. With `--writer trainer`, the default, it loads through Megatron-LM's own load_checkpoint, and
`--saved-args` builds the model from the folder's `args`. A torch_dist folder can be checked under any degrees.
`prove` has mapc read what the writer saved, and runs `check` on what mapc writes. The families are in `../families`.
"""

import argparse
import contextlib
import json
import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import transformers
from flags import command_line
from judge import check
from models import WRITERS
from options import FAMILIES, Options, config_of, family_of, write_original
from proof import prove
from without_gpu import import_megatron, on_ranks

CALLS = {
    "trainer": "Megatron-LM's argument parser, model builder and save_checkpoint (megatron.training)",
    "bridge": "Megatron-Bridge's provider and save_megatron_model",
    "import": "Megatron-Bridge's AutoBridge.import_ckpt",
    "verl": "verl 0.9.1's MegatronCheckpointManager.save_checkpoint with use_dist_checkpointing",
}


def facts(o: Options, options: str) -> dict[str, Any]:
    config = config_of(o)
    family, trainer = config.model_type, o.writer == "trainer"
    converter = "megatron-bridge 0.6.2" if family_of(o).is_in_bridge else "mbridge 0.15.1"
    evidence = f"The original model. {converter} converted it. "
    evidence += (
        "A float32 model built from the saved args and loaded by load_checkpoint"
        if trainer
        else "A float32 model from Megatron-Bridge's provider, loaded by dist_checkpointing.load,"
    )
    evidence += " matches transformers' logits within 1e-4."
    if family == "qwen3_vl":
        evidence += (
            " The input held an image, and transformers' mergers were given the tanh GELU that Megatron-Bridge uses."
        )
    if family_of(o).is_in_bridge:
        evidence += " Megatron-Bridge's export of that model equals the original exactly."
    imitated = [
        "Plain torch did the arithmetic of Transformer Engine's kernels; its names, shapes and "
        "_extra_state come from its real modules."
    ] * (not o.local)
    imitated += ["Plain torch stood in for flash-linear-attention's kernels."] * hasattr(config, "linear_key_head_dim")
    imitated += ["Plain torch stood in for mamba_ssm's scan and gated norm."] * (family == "nemotron_h")
    imitated += [
        "linear_q_proj was kept a plain linear layer, as in Core 0.16.1; 0.19.2 adds a norm to it that "
        "Megatron-Bridge cannot fill."
    ] * (getattr(config, "q_lora_rank", 1) is None)
    imitated += ["rotary_percent was set by hand, as Megatron-Bridge does not find it in this config."] * (
        not trainer and family in ("glm4_moe", "qwen3_next")
    )
    imitated += ["The CUDA random state is a placeholder."] * (o.rng or o.writer == "import")
    imitated += ["config.json was copied in; the writer does not save it."] * (not o.bare)
    if getattr(config, "num_nextn_predict_layers", 0):
        evidence += " The multi-token layer's output matches transformers' decoder layer under DeepSeek's formula."
        imitated.append(
            "The original's multi-token layer was added by hand under the released names, without the "
            "copies of the embedding and head that releases keep in it."
        )
    degrees = {
        k: v
        for k in ("tp", "pp", "vpp", "ep", "etp", "dp")
        if (v := getattr(o, k)) and (v > 1 or k in ("tp", "pp", "etp"))
    }
    case = dict(
        written_by=f"megatron-core 0.19.2, {converter}, transformer_engine 2.21.0, torch 2.11.0: {CALLS[o.writer]}; "
        f"{'local' if o.local else 'Transformer Engine'} layer spec, CPU, gloo",
        family=family,
        source="megatron",
        parallel=degrees,
        expect="convert",
        expected_from=evidence,
        derived=" ".join(imitated) or "Nothing.",
        notes=f"{o.notes} Options of tests/megatron_cases/cases.py: {options}".strip(),
    )
    if trainer:
        case["trainer_flags"] = shlex.join([*command_line(o), "--bf16"])
    if trainer and o.format == "torch":
        settings = [f"make_vocab_size_divisible_by={o.vocab_multiple}"] + ["transformer_impl=local"] * o.local
        settings += ["moe_grouped_gemm=true"] * ("--moe-grouped-gemm" in case["trainer_flags"])
        settings += [f"pipeline_model_parallel_layout={o.layout}"] * bool(o.layout)
        case["reverse"] = [
            word
            for k, v in degrees.items()
            if k != "dp" and (k, v) != ("pp", 1)
            for word in ("--vp" if k == "vpp" else f"--{k}", str(v))
        ]
        case["reverse"] += [word for setting in settings for word in ("--set", setting)]
    return case


def make(o: Options, options: str) -> None:
    """Work under relative paths, because the writers record the paths they are given."""
    target, o.hf, o.saved_args = o.path.resolve(), Path(f"tiny-{o.family}"), True
    o.ckpt = Path("global_step_10/actor" if o.writer == "verl" else "checkpoints")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_original(o)
        on_ranks(WRITERS[o.writer], o)
        on_ranks(check, o)
        shutil.copytree(o.ckpt, target / "input")
        (target / "expected").mkdir()
        copies = [("config.json", "expected"), ("model.safetensors", "expected")] + [("config.json", "input")] * (
            not o.bare
        )
        for name, side in copies:
            shutil.copyfile(o.hf / name, target / side / name)
        case = facts(o, options)
    (target / "case.json").write_text(json.dumps(case, indent=2) + "\n")


def parse(words: list[str]) -> Options:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("batch").add_argument("file", type=Path)
    maker, checker, prover = (commands.add_parser(name) for name in ("make", "check", "prove"))
    maker.add_argument("path", type=Path)
    for command in (maker, prover):
        command.add_argument("family", choices=FAMILIES)
        command.add_argument("--set", action="append", default=[], metavar="KEY=JSON", help="change the config")
        command.add_argument("--seed", type=int, default=0)
    prover.add_argument("--mapc", type=Path, default=Path(__file__).parents[2] / "target/debug/mapc")
    prover.add_argument("--mapc-set", action="append", default=[], metavar="KEY=VALUE", help="for mapc's output")
    prover.add_argument("--keep", type=Path, help="work in this new folder, and leave it")
    prover.set_defaults(saved_args=False)
    maker.add_argument("--bare", action="store_true", help="leave config.json out of input/")
    maker.add_argument("--notes", default="", help="must come last")
    checker.add_argument("ckpt", type=Path)
    checker.add_argument("hf", type=Path)
    checker.add_argument("--saved-args", action="store_true", help="build the model from the folder's args")
    for command in (maker, checker, prover):
        for name, default in dict(tp=1, pp=1, vpp=None, ep=1, etp=None, dp=1, vocab_multiple=16).items():
            command.add_argument("--" + name.replace("_", "-"), type=int, default=default)
        command.add_argument("--writer", choices=WRITERS, default="trainer")
        command.add_argument("--format", choices=["torch", "torch_dist"], default="torch", help="the trainer's format")
        command.add_argument(
            "--layout", help="pipeline_model_parallel_layout; give --vpp if it has more parts than --pp"
        )
        command.add_argument("--local", action="store_true", help="the layer spec without Transformer Engine")
        command.add_argument("--sequential", action="store_true", help="experts without grouped GEMM")
        command.add_argument("--rng", action="store_true", help="save random state")
        command.add_argument("--verbose", action="store_true")
    return parser.parse_args(words)


def main(words: list[str]) -> None:
    o = parse(words)
    import_megatron()
    transformers.logging.disable_progress_bar()
    if o.command == "batch":
        for line in filter(str.strip, o.file.read_text().splitlines()):
            main(shlex.split(line))
    elif o.command == "make":
        make(o, shlex.join(words[2 : words.index("--notes") if o.notes else None]))
    elif o.command == "prove":
        prove(o)
    else:
        on_ranks(check, o)


if __name__ == "__main__":
    main(sys.argv[1:])
