"""Small models with trained tokenizers, and llama.cpp's own programs to run them in."""

import functools
import io
import json
import tempfile
from pathlib import Path

import numpy as np
import sentencepiece
import tokenizers
import torch
import transformers
from support import ROOT, logits, run, tiny_model
from tokenizers import pre_tokenizers, processors

PROGRAMS = ROOT / ".venvs/llamacpp/bin"
# As shares of the logits' norm. A wrong model is off by 0.3 or more.
TOLERANCES = dict(f32=0.0005, f16=0.005, bf16=0.03, q8_0=0.1)
TEXT = [
    "Weights move between frameworks; we'll count 1, 22, 333 and 4444 of them in the morning.",
    "The quick brown fox jumps over the lazy dog, and then it's 2048 steps to the next checkpoint.",
    "Ein schöner Tag für größere Modelle, und naïve café owners say HELLO to the world.\n\nIT'S 2048/4444",
] * 4
PROMPT = "The lazy fox counts 44442048 weights, and IT'S a schöner Tag in the world of checkpoints\n\n☃ helloWorld"
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
CAPITALS, SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
PATTERNS = {
    "llama-bpe": WORDS.replace("DIGITS", r"\p{N}{1,3}"),
    "dbrx": WORDS.replace("DIGITS", r"\p{N}{1,3}"),
    "qwen2": WORDS.replace("DIGITS", r"\p{N}"),
    "tekken": rf"[^\r\n\p{{L}}\p{{N}}]?{CAPITALS}*{SMALL}+|[^\r\n\p{{L}}\p{{N}}]?{CAPITALS}+{SMALL}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
}
TOKENS = 380


def byte_level(folder, rules):
    """A tokenizer.json with the splitting rules that llama.cpp has under that name."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=rules in ("llama-bpe", "tekken")))
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=rules not in PATTERNS)]
    if rules in PATTERNS:
        steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(PATTERNS[rules]), "isolated"))
    if rules == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), tokenizers.decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=TOKENS - 3, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(TEXT, trainer)
    tokenizer.add_special_tokens(["<|begin|>", "<|end|>"])
    tokenizer.add_tokens(["<think>"])
    if rules == "llama-bpe":
        first = [("<|begin|>", tokenizer.token_to_id("<|begin|>"))]
        tokenizer.post_processor = processors.TemplateProcessing(single="<|begin|> $A", special_tokens=first)
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<|begin|>", eos_token="<|end|>", chat_template=TEMPLATE
    )
    wrapped.save_pretrained(folder)
    return tokenizer.encode(PROMPT).ids


@functools.cache
def pieces(**options):
    proto, usual = io.BytesIO(), dict(model_type="bpe", normalization_rule_name="identity", vocab_size=TOKENS)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT),
        model_writer=proto,
        byte_fallback=True,
        remove_extra_whitespaces=False,
        minloglevel=2,
        num_threads=1,
        **usual | options,
    )
    return proto.getvalue()


def sentence_piece(folder, kind):
    """`kind` is transformers' class, and with `+json` only what transformers 5 saves of it is kept."""
    name = kind.removesuffix("+json")
    proto = pieces(add_dummy_prefix=name == "LlamaTokenizer", user_defined_symbols="<turn>")
    (folder / "tokenizer.model").write_bytes(proto)
    settings = dict(tokenizer_class=name, bos_token="<s>", eos_token="</s>", unk_token="<unk>", add_bos_token=True)
    settings |= dict(pad_token="<unk>", mask_token="<unk>", chat_template=TEMPLATE)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if kind.endswith("+json"):
        transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
        (folder / "tokenizer.model").unlink()
    return sentencepiece.SentencePieceProcessor(model_proto=proto).encode(PROMPT, add_bos=True)


def model_with_tokenizer(folder, family, tokenizer, dtype=torch.float32, **changes):
    """It returns the ids that the tokenizer's own library gives the prompt."""
    sizes = dict(hidden_size=64, num_attention_heads=4, intermediate_size=96, num_hidden_layers=2, head_dim=16)
    tiny_model(family, folder, dtype, **sizes | dict(vocab_size=TOKENS + 4, max_position_embeddings=256) | changes)
    return sentence_piece(folder, tokenizer) if "Tokenizer" in tokenizer else byte_level(folder, tokenizer)


def in_llama_cpp(model, prompt=PROMPT):
    """The prompt's ids, and the logits after its last token."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["--offline", "-t", 1, "-c", 128, "-fa", "off", "-ctk", "f32", "-ctv", "f32", "--no-escape"]
        command = [PROGRAMS / "llama-debug", "-m", model, "-p", prompt, "--save-logits", "--logits-output-dir", folder]
        run(*command, *options, errors="replace")
        stem = f"{folder}/llamacpp-{Path(model).stem}"
        return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), torch.tensor(
            np.fromfile(f"{stem}.bin", np.float32)
        )


def tokenized(model, prompt):
    """Unlike `in_llama_cpp`, this finds control tokens in the text."""
    command = [PROGRAMS / "llama-tokenize", "-m", model, "-p", prompt, "--ids", "--log-disable", "--no-escape"]
    return json.loads(run(*command).stdout)


def last_logits(folder, ids):
    return logits(folder, torch.tensor([ids]))[0, -1]


def distance(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()
