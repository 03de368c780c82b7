//! The rules by which llama.cpp can split text before it merges. A file names them, and does not spell them out.

use std::sync::LazyLock;

use serde::Deserialize;
use serde_json::{Value as Json, json};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Rules {
    /// The first is written.
    names: Vec<String>,
    /// Without one, the byte-level step splits by its own.
    pattern: Option<String>,
    splits_digits: bool,
    /// A word that is a token is not merged from its letters.
    pub ignore_merges: bool,
    /// What llama.cpp does where a file does not say.
    pub adds_bos: bool,
}

static KNOWN: LazyLock<Vec<Rules>> =
    LazyLock::new(|| serde_json::from_str(include_str!("pre_tokenizers.json")).unwrap_or_default());

/// The steps of a `Sequence`, which has them in `field`, or else the one step that it is.
pub fn steps<'j>(step: &'j Json, field: &str) -> Vec<&'j Json> {
    match step[field].as_array() {
        Some(inner) => inner.iter().flat_map(|step| steps(step, field)).collect(),
        None if step.is_null() => vec![],
        None => vec![step],
    }
}

pub fn names() -> impl Iterator<Item = &'static str> {
    KNOWN.iter().map(Rules::name)
}

impl Rules {
    pub fn named(name: &str) -> Option<&'static Self> {
        KNOWN.iter().find(|rules| rules.names.iter().any(|own| own == name))
    }

    /// Those that a `tokenizer.json` spells.
    pub fn recognise(pre_tokenizer: &Json, ignore_merges: bool) -> Option<&'static Self> {
        let mut found: Vec<Json> = steps(pre_tokenizer, "pretokenizers").into_iter().cloned().collect();
        for step in found.iter_mut().filter(|step| step["type"] == "ByteLevel") {
            // Offsets change no token, and older files leave out `use_regex`.
            step["trim_offsets"] = true.into();
            step["use_regex"] = (step["use_regex"] != false).into();
        }
        KNOWN.iter().find(|rules| rules.ignore_merges == ignore_merges && rules.steps() == found)
    }

    pub fn name(&self) -> &str {
        &self.names[0]
    }

    /// As `tokenizer.json` spells them.
    pub fn steps(&self) -> Vec<Json> {
        let mut steps = Vec::new();
        if self.splits_digits {
            steps.push(json!({"type": "Digits", "individual_digits": true}));
        }
        if let Some(pattern) = &self.pattern {
            steps
                .push(json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false}));
        }
        let use_regex = self.pattern.is_none();
        steps.push(
            json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": use_regex}),
        );
        steps
    }
}
