//! The tokenizer inside a GGUF file: made from transformers' files, and turned back into them.

mod export;
mod files;
mod import;
mod pre;
mod spaces;
mod special;
mod stops;
mod table;
mod templates;

pub use export::to_files;
pub use files::Files;
pub use import::to_keys;

use super::Keys;

pub const GENERATION_CONFIG: &str = "generation_config.json";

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

/// In bytes. SentencePiece merges no longer piece, and finding the merges of one takes the square of its length.
const LONGEST_PIECE: usize = 256;

/// Each way to cut a piece in two, unless it is too long to have been merged.
fn halves(piece: &str) -> impl Iterator<Item = (&str, &str)> {
    let piece = if piece.len() <= LONGEST_PIECE { piece } else { "" };
    piece.char_indices().skip(1).map(move |(at, _)| piece.split_at(at))
}

/// What a token is for, under transformers' name and under the key of its id.
#[derive(Clone, Copy, PartialEq)]
struct Role {
    name: &'static str,
    key: &'static str,
}

const BOS: Role = Role { name: "bos", key: "tokenizer.ggml.bos_token_id" };
const EOS: Role = Role { name: "eos", key: "tokenizer.ggml.eos_token_id" };
const UNK: Role = Role { name: "unk", key: "tokenizer.ggml.unknown_token_id" };
const PAD: Role = Role { name: "pad", key: "tokenizer.ggml.padding_token_id" };
const SEP: Role = Role { name: "sep", key: "tokenizer.ggml.seperator_token_id" };
const MASK: Role = Role { name: "mask", key: "tokenizer.ggml.mask_token_id" };
const ROLES: [Role; 6] = [BOS, EOS, UNK, PAD, SEP, MASK];

/// What fine-tuning has changed between two tokenizers, if anything.
pub fn difference(one: &Keys, other: &Keys) -> Option<&'static str> {
    let compared =
        [(TOKENS, "tokens"), (MERGES, "merges"), (EOS.key, "last token of a text"), (TEMPLATE, "chat template")];
    compared.into_iter().find(|(key, _)| one.get(*key) != other.get(*key)).map(|(_, what)| what)
}

fn unlike_llama_cpp(why: &str) -> crate::Error {
    err!(Usage, "llama.cpp would not tokenize as this tokenizer does")
        .note(why)
        .help("mapc writes BPE tokenizers, of bytes or of SentencePiece's kind; see that this one is the model's")
}
