//! The tokenizer inside a GGUF file: made from transformers' files, and turned back into them.

mod export;
mod files;
mod import;
mod pre;
mod spaces;
mod special;

pub use export::to_files;
pub use files::Files;
pub use import::to_keys;

pub const TOKENS: &str = "tokenizer.ggml.tokens";
const PRE: &str = "tokenizer.ggml.pre";
const MODEL: &str = "tokenizer.ggml.model";
const TYPES: &str = "tokenizer.ggml.token_type";
const SCORES: &str = "tokenizer.ggml.scores";
const MERGES: &str = "tokenizer.ggml.merges";
const NFC: &str = "tokenizer.ggml.normalizer.nfc";
const SPACE_PREFIX: &str = "tokenizer.ggml.add_space_prefix";
const ADD_BOS: &str = "tokenizer.ggml.add_bos_token";
const ADD_EOS: &str = "tokenizer.ggml.add_eos_token";
const TEMPLATE: &str = "tokenizer.chat_template";

/// The values of [`MODEL`] for SentencePiece's algorithm, and for merges of bytes.
const BY_SCORES: &str = "llama";
const BY_MERGES: &str = "gpt2";

/// The types of token, which are SentencePiece's.
const NORMAL: i64 = 1;
const UNKNOWN: i64 = 2;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
const UNUSED: i64 = 5;
const BYTE: i64 = 6;

/// What SentencePiece writes for a space.
const SPACE: &str = "\u{2581}";

/// The roles of tokens, under transformers' names and under the keys of their ids.
const ROLES: [(&str, &str); 6] = [
    ("bos", "tokenizer.ggml.bos_token_id"),
    ("eos", "tokenizer.ggml.eos_token_id"),
    ("unk", "tokenizer.ggml.unknown_token_id"),
    ("pad", "tokenizer.ggml.padding_token_id"),
    ("sep", "tokenizer.ggml.seperator_token_id"),
    ("mask", "tokenizer.ggml.mask_token_id"),
];

fn unlike_llama_cpp(why: &str) -> crate::Error {
    err!(Usage, "llama.cpp would not tokenize as this tokenizer does")
        .note(why)
        .help("mapc writes BPE tokenizers, of bytes or of SentencePiece's kind; see that this one is the model's")
}
