import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import torch
from safetensors.torch import load_file

ROOT = Path(__file__).parents[2]
CORPUS = ROOT / "tests/corpus"
MAPC = Path(os.environ.get("MAPC", ROOT / "target/debug/mapc"))


def run(*command, status=0, env=None, timeout=600, **kwargs):
    environment = os.environ | {key: str(value) for key, value in (env or {}).items()}
    done = subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, env=environment, timeout=timeout, **kwargs
    )
    assert status is None or done.returncode == status, (
        f"exit {done.returncode}\n{done.stdout[-3000:]}\n{done.stderr[-6000:]}"
    )
    assert "panicked" not in done.stderr
    return done


def cli(*arguments, **kwargs):
    return run(MAPC, *arguments, **kwargs)


def cli_json(*arguments, **kwargs):
    return json.loads(cli(*arguments, "--json", **kwargs).stdout)


def refused(*arguments, mentions, **kwargs):
    """Asserts a refusal that names its cause and leaves nothing at or beside the output."""
    folder = Path(arguments[arguments.index("-o") + 1]).parent if "-o" in arguments else None
    before = folder and sorted(folder.iterdir())
    message = cli(*arguments, status=2, **kwargs).stderr
    assert all(word in message for word in ([mentions] if isinstance(mentions, str) else mentions)), message
    assert not folder or sorted(folder.iterdir()) == before
    return message


def python_of(environment):
    return ROOT / ".venvs" / environment / "bin/python"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(count, *command, environment="main", **kwargs):
    launcher = [
        python_of(environment),
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    return run(*launcher, f"--nproc-per-node={count}", *command, **kwargs)


def source(case):
    return CORPUS / case / "input"


def answer(case):
    return CORPUS / case / "expected"


def copy(folder, to):
    return Path(shutil.copytree(folder, to))


def write_files(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def weights(folder):
    return {
        name: tensor for path in Path(folder).glob("model*.safetensors") for name, tensor in load_file(path).items()
    }


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def bits(tensor):
    return tensor.dtype, tuple(tensor.shape), tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_same(got, wanted):
    got, wanted = (side if isinstance(side, dict) else weights(side) for side in (got, wanted))
    assert wanted and sorted(got) == sorted(wanted)
    assert [name for name in wanted if bits(got[name]) != bits(wanted[name])] == []


def tiny_model(family, folder, dtype=torch.float32, **changes):
    """Sizes that differ and do not divide evenly, and every parameter random."""
    import transformers

    torch.manual_seed(0)
    sizes = dict(
        hidden_size=48,
        num_attention_heads=6,
        num_hidden_layers=4,
        vocab_size=101,
        max_position_embeddings=64,
        bos_token_id=1,
        eos_token_id=2,
    )
    if family not in ("gpt2", "bloom", "opt"):
        sizes |= dict(num_key_value_heads=2, intermediate_size=60)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes | changes))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(1.0 if parameter.dim() == 1 and name.endswith("weight") else 0.0, 0.2)
    model.to(dtype).save_pretrained(folder)
    return folder


def logits(folder, tokens=None, **options):
    import transformers

    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not any(info.values()), info
    with torch.no_grad():
        return model(torch.arange(48).view(2, 24) * 7 % 90 if tokens is None else tokens).logits


def trained(name):
    from huggingface_hub import hf_hub_download

    # File by file, since a snapshot needs a listing of one commit, which a mirror of `main` may lack.
    files = ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"]
    [folder] = {Path(hf_hub_download(name, file)).parent for file in files}
    return folder


SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
