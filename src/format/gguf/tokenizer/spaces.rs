//! What a tokenizer of SentencePiece's kind does to text before it merges, against the little that llama.cpp does.

use serde_json::Value as Json;

use super::files::{SentencePiece, TokenizerJson};
use super::{SPACE, pre, unlike_llama_cpp};
use crate::error::{Diagnostic, Result};

#[derive(Default)]
pub struct Spaces {
    /// A space is put before the text.
    pub has_prefix: bool,
    /// Runs of spaces become one, which llama.cpp cannot do.
    are_collapsed: bool,
    /// Nothing is merged across a space, which llama.cpp does not prevent.
    are_boundaries: bool,
    /// The pieces that are cut out before merging, though they are no added tokens.
    pub kept_whole: Vec<String>,
}

impl Spaces {
    pub fn of_pieces(model: &SentencePiece, settings: &Json) -> Self {
        let has_prefix = settings["add_prefix_space"].as_bool().unwrap_or(model.normalizer.adds_space_prefix());
        Self { has_prefix, are_collapsed: model.normalizer.collapses_spaces(), ..Self::default() }
    }

    pub fn of_steps(fast: &TokenizerJson, settings: &Json) -> Result<Self> {
        let mut spaces = Self::default();
        let normalizers = pre::steps(&fast.normalizer, "normalizers");
        for step in normalizers.iter().chain(&pre::steps(&fast.pre_tokenizer, "pretokenizers")) {
            let pattern = step["pattern"]["String"].as_str().or(step["pattern"]["Regex"].as_str()).unwrap_or_default();
            match (step["type"].as_str().unwrap_or_default(), pattern) {
                ("Prepend", _) if step["prepend"] == SPACE => spaces.has_prefix = true,
                ("Metaspace", _) => {
                    spaces.has_prefix |= step["prepend_scheme"] != "never" && step["add_prefix_space"] != false;
                    spaces.are_boundaries = step["split"] != false;
                }
                ("Replace", " ") if step["content"] == SPACE => {}
                // This makes up for Metaspace, which puts no prefix before a space.
                ("Replace", "\\A\u{2581}") => {}
                ("Replace", "\\A +| +\\z" | " {2,}") => spaces.are_collapsed = true,
                // By then no space is left to split at.
                ("Split", " ") if !normalizers.is_empty() => {}
                ("Split", _)
                    if step["behavior"] == "Isolated"
                        && let Some(words) = alternatives(pattern) =>
                {
                    spaces.kept_whole.extend(words);
                }
                _ => return Err(unlike_llama_cpp(&format!("tokenizer.json has the step {step}"))),
            }
        }
        // Llama's class builds its steps anew from this setting.
        if settings["tokenizer_class"].as_str().is_some_and(|class| class.starts_with("LlamaTokenizer")) {
            spaces.has_prefix = settings["add_prefix_space"].as_bool().unwrap_or(spaces.has_prefix);
        }
        Ok(spaces)
    }

    /// Whether the text of `piece` is cut apart before it could be merged.
    pub fn splits(&self, piece: &str) -> bool {
        self.are_boundaries && piece.rfind(SPACE).is_some_and(|at| at > 0)
    }

    pub fn warning(&self) -> Option<Diagnostic> {
        let message = "the tokenizer removes repeated and outer spaces, and llama.cpp will keep them";
        self.are_collapsed.then(|| Diagnostic::warning(message))
    }
}

/// The words of a pattern that only lists some, with `|` between them.
fn alternatives(pattern: &str) -> Option<Vec<String>> {
    let (mut words, mut word, mut letters) = (Vec::new(), String::new(), pattern.chars());
    while let Some(letter) = letters.next() {
        match letter {
            '|' => words.push(std::mem::take(&mut word)),
            '\\' => word.push(letters.next().filter(|escaped| !escaped.is_ascii_alphanumeric())?),
            _ if "()[]{}?*+^$.".contains(letter) => return None,
            _ => word.push(letter),
        }
    }
    words.push(word);
    Some(words)
}
