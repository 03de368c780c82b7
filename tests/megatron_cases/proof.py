"""Proves a map in both directions against the real Megatron, on a tiny random model."""

import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from judge import check, require_close
from models import WRITERS
from options import Options, config_of, family_of, read_tensors, write_original
from without_gpu import on_ranks


def prove(o: Options) -> None:
    o.mapc = o.mapc.absolute()
    with contextlib.ExitStack() as stack:
        folder = o.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        o.hf = folder / "original/model"
        write_original(o)
        family = family_of(o)

        if family.is_in_bridge:
            o.ckpt = folder / "theirs/checkpoint"
            on_ranks(WRITERS[o.writer], o)
            read_back(o, folder / "theirs")

        o.ckpt = folder / "ours/checkpoint"
        o.ckpt.parent.mkdir()
        convert(o, o.hf, o.ckpt, "--to", "megatron", *output_options(o))
        o.saved_args = True
        on_ranks(check, o)
        read_back(o, folder / "ours")
    print(f"proved {o.family}", file=sys.stderr)


def output_options(o: Options) -> list[str]:
    words = ["--format", o.format, "--tp", o.tp, "--pp", o.pp, "--vp", o.vpp or 1, "--ep", o.ep, "--etp", o.etp or o.tp]
    # Megatron-Bridge does not pad the vocabulary.
    settings = [f"make_vocab_size_divisible_by={o.vocab_multiple if o.writer == 'trainer' else 1}", *o.mapc_set]
    if any("expert" in name for name in read_tensors(o.hf)) and o.format == "torch":
        settings.append(f"moe_grouped_gemm={str(not o.sequential and not o.local).lower()}")
    if o.layout:
        settings.append(f"pipeline_model_parallel_layout={o.layout}")
    if o.local:
        settings.append("transformer_impl=local")
    for setting in settings:
        words += ["--set", setting]
    return [str(word) for word in words]


def run_mapc(o: Options, source: Path, out: Path, *words: str) -> subprocess.CompletedProcess[str]:
    command = [o.mapc, "convert", source, "-o", out, "--no-sync", "--json", *words]
    return subprocess.run(command, capture_output=True, text=True)


def convert(o: Options, source: Path, out: Path, *words: str) -> None:
    done = run_mapc(o, source, out, *words)
    assert done.returncode == 0, f"{source} {' '.join(words)}\n{done.stdout}{done.stderr}"
    for warning in json.loads(done.stdout)["warnings"]:
        print(f"mapc warns, of {source.parent.name}: {warning['message']}", file=sys.stderr)
        assert warning["code"] != "uncovered_fields", warning["facts"]


def read_back(o: Options, folder: Path) -> None:
    """With the config, the tensors are the original's. Without, so are the logits, or else mapc refuses."""
    convert(o, o.ckpt, folder / "with-config", "--to", "hf", "--config", str(o.hf))
    require_same_tensors(folder / "with-config", o.hf)
    (o.ckpt / "config.json").unlink(missing_ok=True)
    derived = folder / "from-args"
    if not family_of(o).args_suffice:
        done = run_mapc(o, o.ckpt, derived, "--to", "hf")
        assert done.returncode == 2 and "config" in done.stdout + done.stderr, done.stdout + done.stderr
        return
    convert(o, o.ckpt, derived, "--to", "hf")
    require_same_tensors(derived, o.hf)
    inputs = family_of(o).inputs(config_of(o))
    with torch.no_grad():
        got = family_of(Options(hf=derived)).reference(derived, inputs).logits
        require_close("under the derived config, logits", got, family_of(o).reference(o.hf, inputs).logits)


def require_same_tensors(folder: Path, original: Path) -> None:
    got, want = read_tensors(folder), read_tensors(original)
    assert got.keys() == want.keys(), f"{folder}: {sorted(got.keys() ^ want.keys())}"
    for name in want:
        assert torch.equal(got[name].float(), want[name].float()), f"{folder}: {name} differs"
