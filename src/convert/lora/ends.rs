//! A model's embedding and head, which may be one tensor until an adapter makes them differ.

use serde_json::{Value, json};

use super::adapter::Adapter;
use super::merge::{Model, weight_of};
use super::settings::Settings;
use crate::convert::{Equality, vocabulary};
use crate::error::Result;
use crate::format::Stored;
use crate::runtime;

/// transformers' name for the head of a language model.
const HEAD: &str = "lm_head";
/// PEFT's tasks that bring a head of their own, and how transformers ends the names of their classes.
const TASKS: [(&str, &str); 3] = [
    ("SEQ_CLS", "ForSequenceClassification"),
    ("TOKEN_CLS", "ForTokenClassification"),
    ("QUESTION_ANS", "ForQuestionAnswering"),
];
/// A config names each.
const MOST_LABELS: u64 = 1 << 20;

/// Whether the head is the embedding, if the config says.
pub fn stated_tie(config: &Value) -> Option<bool> {
    config["tie_word_embeddings"].as_bool().or(config["text_config"]["tie_word_embeddings"].as_bool())
}

fn leaf(module: &str) -> &str {
    module.rsplit('.').next().unwrap_or(module)
}

pub fn is_head(module: &str) -> bool {
    [HEAD, "embed_out", "proj_out", "output_layer"].contains(&leaf(module))
}

pub fn is_embedding(module: &str) -> bool {
    !is_head(module) && (leaf(module).contains("emb") || ["wte", "shared"].contains(&leaf(module)))
}

/// The module of the tokens' embedding.
pub fn embedding(model: &Model, config: &Value) -> Option<String> {
    let matrices = model.iter().filter(|(_, tensor)| tensor.shape().len() == 2);
    let modules = matrices.filter_map(|(name, tensor)| Some((name.strip_suffix(".weight")?, tensor.shape()[0])));
    let likeness =
        |&(module, rows): &(&str, u64)| (Some(rows) == vocabulary::size(config), rows, std::cmp::Reverse(module.len()));
    modules.filter(|(module, _)| is_embedding(module)).max_by_key(likeness).map(|(module, _)| module.into())
}

/// Sets a field of the config, and of that of its text model, where they have it. Otherwise it is added.
pub fn restate(config: &mut Value, field: &str, value: Value) {
    let is_nested = !config["text_config"][field].is_null();
    if is_nested {
        config["text_config"][field] = value.clone();
    }
    if config.is_object() && (!is_nested || !config[field].is_null() || value.is_boolean()) {
        config[field] = value;
    }
}

/// Makes a causal language model the classifier that an adapter was trained as, such as a reward model.
pub fn suit_task(model: &mut Model, adapter: &Adapter, settings: &Settings, config: &mut Value) -> Result<()> {
    const SCORE: &str = "score.weight";
    let task = settings.stated["task_type"].as_str().unwrap_or_default();
    let Some((_, suffix)) = TASKS.iter().find(|(known, _)| *known == task) else { return Ok(()) };
    let class = config["architectures"][0].as_str().unwrap_or_default();
    let has_new_head = adapter.saved.keys().any(|name| !model.contains_key(name));
    if class.ends_with(suffix) || !has_new_head {
        return Ok(());
    }
    let labels = adapter.saved.get(SCORE).and_then(|score| score.shape().first().copied());
    let (Some(family), Some(labels @ ..=MOST_LABELS)) = (class.strip_suffix("ForCausalLM"), labels) else {
        return Err(err!(Usage, "the adapter has a head for the task_type {task}, and the base is a {class}")
            .help(format!("load the base with AutoModel{suffix}, save it, and give that as --base")));
    };
    config["architectures"] = json!([format!("{family}{suffix}")]);
    config["id2label"] = (0..labels).map(|label| (label.to_string(), format!("LABEL_{label}"))).collect();
    config["label2id"] = (0..labels).map(|label| (format!("LABEL_{label}"), label)).collect();
    model.shift_remove(&weight_of(HEAD));
    Ok(())
}

/// The modules of an embedding and the head that is tied to it.
pub struct Tie {
    embedding: String,
    head: String,
    /// The model's files have no tensor for the head.
    lacks_head: bool,
    /// Nor does the adapter name it.
    is_name_assumed: bool,
}

fn equality(head: &str, [first, second]: [Stored; 2], complaint: String) -> Result<Option<Equality>> {
    let help = "if they were trained apart, set tie_word_embeddings to false in the config";
    if first.shape() != second.shape() {
        return Err(err!(Checkpoint, "{complaint}").help(help));
    }
    let second = second.cast(first.dtype);
    Ok((!first.is_alias_of(&second)).then(|| Equality::required(head, [first, second], complaint, help)))
}

/// Gives the adapter's head the name that the base's files have for it, which transformers changes as it loads them.
pub fn name_head_as_in(model: &Model, adapter: &mut Adapter) {
    let heads: Vec<&str> =
        model.keys().filter_map(|name| name.strip_suffix(".weight")).filter(|module| is_head(module)).collect();
    let [own] = heads[..] else { return };
    *adapter = adapter.renamed(|name: &str| match name.strip_prefix(HEAD) {
        Some(rest @ ("" | ".weight" | ".bias")) => format!("{own}{rest}"),
        _ => name.into(),
    });
}

impl Adapter {
    fn has_update(&self, module: &str) -> bool {
        self.updates.iter().any(|update| update.module == module)
    }

    fn changes(&self, module: &str) -> bool {
        self.has_update(module) || self.saved.contains_key(&weight_of(module)) || self.tokens.contains_key(module)
    }
}

impl Tie {
    pub fn find(model: &Model, adapter: &Adapter, config: &Value) -> Result<Option<Self>> {
        let Some(embedding) = embedding(model, config) else { return Ok(None) };
        let own = model.keys().filter_map(|name| name.strip_suffix(".weight")).find(|module| is_head(module));
        let whole = adapter.saved.keys().chain(adapter.shared.keys()).filter_map(|name| name.strip_suffix(".weight"));
        let mut adapted = adapter.updates.iter().map(|update| update.module.as_str()).chain(whole);
        let named = own.or(adapted.find(|module| is_head(module)));

        let class = config["architectures"][0].as_str().unwrap_or("ForCausalLM");
        let is_language_model = class.ends_with("ForCausalLM") || class.ends_with("LMHeadModel");
        let has_head = named.is_some() || is_language_model || class.ends_with("Generation") || class.ends_with("LM");
        if !has_head || !stated_tie(config).unwrap_or(own.is_none()) {
            return Ok(None);
        }
        let tie = Self {
            head: named.unwrap_or(HEAD).into(),
            embedding,
            lacks_head: own.is_none(),
            is_name_assumed: named.is_none(),
        };
        // A decoder's embedding is tied too, and some such models scale their logits only while they are tied.
        // A head of several layers has its tied matrix under a name that no file tells.
        let has_layered_head = class.ends_with("MaskedLM")
            || model.keys().any(|name| name.starts_with("cls.") || name.starts_with("lm_head."));
        let is_plain = config["is_encoder_decoder"] != true && (named.is_some() || !has_layered_head);
        if !is_plain && (adapter.changes(&tie.embedding) || adapter.changes(&tie.head)) {
            return Err(err!(
                Usage,
                "the adapter changes {} or the head that is tied to it, and mapc cannot untie a {class}",
                tie.embedding
            )
            .help("use the adapter as it is, without merging"));
        }
        Ok(Some(tie))
    }

    /// A base that has both ends must have them equal, since only one is used from here on.
    pub fn of_base(&self, model: &Model, adapter: &Adapter) -> Result<Option<Equality>> {
        let [embedding, head] = [&self.embedding, &self.head].map(|module| weight_of(module));
        let is_replaced = |name: &String| adapter.shared.contains_key(name);
        if self.lacks_head || is_replaced(&embedding) || is_replaced(&head) || adapter.saved.contains_key(&head) {
            return Ok(None);
        }
        let complaint = format!("in the base, {embedding} and {head} are tied, but differ");
        equality(&head, [model[&embedding].clone(), model[&head].clone()], complaint)
    }

    /// Whether the merged model gets a head under a name that neither the base nor the adapter has.
    pub fn invents_a_head(&self, model: &Model) -> bool {
        self.is_name_assumed && model.contains_key(&weight_of(&self.head))
    }

    /// Gives each end a tensor of its own, and the adapter what it leaves to the tie.
    pub fn part(&self, model: &mut Model, adapter: &mut Adapter, settings: &Settings) {
        let [embedding, head] = [&self.embedding, &self.head].map(|module| weight_of(module));
        match (adapter.shared.contains_key(&embedding), adapter.shared.contains_key(&head)) {
            (false, true) => model[&embedding] = model[&head].clone(),
            (true, true) => {}
            _ => drop(model.insert(head.clone(), model[&embedding].clone())),
        }
        if let Some(rows) = adapter.tokens.get(&self.embedding).cloned() {
            adapter.tokens.entry(self.head.clone()).or_insert(rows);
        }
        if settings.flag("ensure_weight_tying")
            && let Some(saved) = adapter.saved.get(&embedding).or(adapter.saved.get(&head)).cloned()
        {
            for name in [embedding, head] {
                adapter.saved.entry(name).or_insert(saved.clone());
            }
        }
    }

    /// After the merge: ties the ends again if the adapter has treated them alike, and otherwise says so in the config.
    pub fn rejoin(
        &self,
        model: &mut Model,
        adapter: &Adapter,
        settings: &Settings,
        config: &mut Value,
    ) -> Result<Option<Equality>> {
        if !self.is_kept(adapter, settings)? {
            restate(config, "tie_word_embeddings", false.into());
            return Ok(None);
        }
        let [embedding, head] = [&self.embedding, &self.head].map(|module| weight_of(module));
        let ends = [model[&embedding].clone(), model[&head].clone()];
        if self.lacks_head {
            model.shift_remove(&head);
        } else {
            model[&head] = ends[0].clone();
        }
        let complaint = format!("{embedding} and {head} are tied, but differ when the adapter is merged");
        equality(&head, ends, complaint)
    }

    fn is_kept(&self, adapter: &Adapter, settings: &Settings) -> Result<bool> {
        let ends = [self.embedding.as_str(), self.head.as_str()];
        let is_ensured = settings.flag("ensure_weight_tying");
        // DoRA takes the norms of an embedding's columns, and of a head's rows.
        let has_norms = adapter.updates.iter().any(|update| update.magnitude.is_some());
        let are_updates_alike = match ends.map(|module| adapter.has_update(module)) {
            [false, false] => true,
            [true, true] => is_ensured && !has_norms,
            _ => false,
        };
        let is_saved = ends.iter().any(|module| adapter.saved.contains_key(&weight_of(module)));
        let are_tokens_alike = match ends.map(|module| adapter.tokens.get(module)) {
            [None, None] => true,
            [Some(ours), Some(theirs)] => {
                let indices = ends.map(|module| settings.token_indices(module));
                (indices[1].is_none() || indices[0] == indices[1]) && runtime::read(ours)? == runtime::read(theirs)?
            }
            _ => false,
        };
        Ok(are_updates_alike && are_tokens_alike && (is_ensured || !is_saved))
    }
}
