"""Published models without a built-in layout, loaded by their own libraries after a conversion."""

from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from support import cli, cli_json

SENTENCES = ["A man is eating bread.", "Der Zug fährt um acht Uhr ab."]


def embeddings(folder):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(str(folder), device="cpu")
    return [model.encode(SENTENCES, convert_to_tensor=True), torch.tensor(model.max_seq_length)]


def transcript(folder):
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(folder)
    inputs = processor(torch.sin(torch.arange(16000) * 0.2).numpy(), sampling_rate=16000, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=4, language="en")
    spelling = torch.tensor(processor.tokenizer(processor.tokenizer.normalize("The colour grey")).input_ids)
    return [tokens, model(**inputs, decoder_input_ids=torch.tensor([[50258, 50259]])).logits, spelling]


def translation(folder):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(f"translate English to German: {SENTENCES[0]}", return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=8)
    return [tokens, model(**inputs, decoder_input_ids=tokens).logits]


MODELS = [
    ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, embeddings),
    ("openai/whisper-tiny", transformers.AutoModelForSpeechSeq2Seq, transcript),
    ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM, translation),
]


@pytest.mark.parametrize(("name", "model_class", "outputs"), MODELS)
def test_a_converted_model_gives_the_originals_outputs(tmp_path, name, model_class, outputs):
    original = Path(snapshot_download(name, allow_patterns=["model.safetensors", "*.json", "*.txt", "*.model"]))
    wanted = outputs(original)
    cli("convert", original, "--to", "hf", "--max-shard-size", "40MB", "--no-sync", "-o", tmp_path / "sharded")

    # As a trainer saves it: under a wrapper's attribute, with tied names, and without any other file.
    state = {f"net.{key}": tensor for key, tensor in model_class.from_pretrained(original).state_dict().items()}
    torch.save({"state_dict": state, "epoch": 1}, tmp_path / "last.ckpt")
    options = ["--to", "hf", "--base", original, "--no-sync", "-o", tmp_path / "trained"]
    # The published T5 has a tensor that its class no longer has.
    options += ["--fill", "*.EncDecAttention.relative_attention_bias.weight"]
    assert cli_json("convert", tmp_path / "last.ckpt", *options)["shapes_checked"]

    for folder in ("sharded", "trained"):
        for got, expected in zip(outputs(tmp_path / folder), wanted, strict=True):
            assert torch.equal(got, expected), folder
