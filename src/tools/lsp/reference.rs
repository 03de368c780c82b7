//! What the language's own names mean, in short. `docs/language.md` has the whole account.

use super::hover::fenced;
use crate::compile::{Namespace, SIGNATURES};

/// A name, what it does, and an example.
type Entry = (&'static str, &'static str, &'static str);

const OPERATIONS: [Entry; 18] = [
    ("rename", "Gives a tensor its new name, and moves no data.", "wte -> embed.weight: rename"),
    (
        "concat",
        "Joins tensors end to end along `dim`: the members of a tuple, or the ranks of the axis after `over`. \
         `groups=n` joins within each of `n` groups. With more ranks than `distinct`, neighbouring ranks hold copies.",
        "weight: concat(dim=0) over tp  # 2 x [4, 8] become [8, 8]",
    ),
    (
        "split",
        "Cuts a tensor along `dim` into the members of a tuple. `parts` is a count or a list of proportions, and \
         `sizes` a list of lengths; a layout makes both unnecessary. `groups=n` cuts within each of `n` groups.",
        "qkv -> {q,k,v}: split(dim=0, groups=kv_heads)",
    ),
    ("stack", "Moves a capture from the name to a new axis at `dim`.", "w.{e} -> w: stack(e)  # 4 x [8] become [4, 8]"),
    (
        "unstack",
        "Moves the axis `dim` into the name, as a capture.",
        "w -> w.{e}: unstack(e)  # [4, 8] becomes 4 x [8]",
    ),
    (
        "same",
        "Compares the copies of a tensor, and keeps one. Going backwards, it makes the copies.",
        "norm.weight: same over tp",
    ),
    (
        "rearrange",
        "Reorders named axes, as einops does. Further arguments give the sizes that the shape does not settle.",
        "q: rearrange(\"(h t two) ... -> (h two t) ...\", h=heads, two=2)",
    ),
    ("transpose", "Swaps two axes, by default the last two.", "weight: transpose  # [4, 8] becomes [8, 4]"),
    (
        "reorder",
        "Cuts `dim` into equal blocks, and makes block `order[k]` the `k`th. `groups=n` does so within each group.",
        "w: reorder(dim=0, order=[2, 0, 1])  # a, b, c become c, a, b",
    ),
    (
        "reshape",
        "Gives the same elements the shape `to`, in which one size may be -1. Going backwards needs `from`.",
        "w: reshape([8, 4], from=[2, 4, 4])",
    ),
    (
        "trim",
        "Cuts padding off `dim`, and refuses more than `from` or `multiple` allows. Going backwards, it pads with zeros.",
        "embed.weight: trim(dim=0, multiple=128 * tp)",
    ),
    ("pad", "Appends zeros to `dim`. Going backwards, it cuts them off.", "embed.weight: pad(dim=0, multiple=128)"),
    (
        "drop",
        "Leaves a tensor out. Going backwards, it writes `restore` if that is given. With a message as `lost`, \
         reading warns if the tensor has other values.",
        "rotary.inv_freq: drop",
    ),
    (
        "omit",
        "Says that the framework has no place for a tensor of the layout. Reading then needs `--fill`.",
        "vision.*: omit",
    ),
    (
        "cast",
        "Casts between `\"float64\"`, `\"float32\"`, `\"float16\"` and `\"bfloat16\"`. Going backwards, it casts to `from`.",
        "w: cast(\"float32\", from=\"bfloat16\")",
    ),
    (
        "stored_as",
        "Says that the framework keeps the tensor in that dtype. Reading changes nothing, and writing casts.",
        "router.bias: stored_as(\"float32\")",
    ),
    ("add", "Adds a number to every element. Going backwards, it subtracts.", "norm.weight: add(1)"),
    ("scale", "Multiplies every element by a number. Going backwards, it divides.", "q.weight: scale(0.5)"),
];

const VALUES: [Entry; 26] = [
    ("config", "The model's Hugging Face config. A field that it lacks is `none`.", "config.hidden_size"),
    ("args", "The framework's own account of the model, such as Megatron's arguments.", "args.num_layers"),
    ("tp", "The tensor-parallel degree, and the axis of that name.", "concat(dim=0) over tp"),
    ("pp", "The number of pipeline stages, and the axis of that name.", "layers.{i within pp}"),
    ("ep", "The expert-parallel degree, and the axis of that name.", "experts.{e within ep}"),
    ("vp", "The number of virtual stages in each pipeline stage.", "require vp == 1, \"no virtual stages\""),
    ("reading", "Whether the framework's tensors are the input.", "if reading:"),
    ("writing", "Whether the framework's tensors are the output.", "if writing:"),
    ("store", "The name of the input's store. As a statement, it names the files to write.", "store megatron"),
    ("format", "The `--format` that was asked for, or `none`.", "if format == \"torch\":"),
    ("optimizer", "The kind of optimizer state that is being read, or `none`.", "if optimizer:"),
    ("min", "The least of some whole numbers.", "min(tp, kv_heads)"),
    ("max", "The greatest of some whole numbers.", "max(1, kv_heads // tp)"),
    ("round_up", "The first multiple of the second number that is not below the first.", "round_up(vocab, 128)"),
    ("gcd", "The greatest common divisor.", "gcd(heads, tp)"),
    ("int", "A number without its fraction.", "int(2.5 * hidden)"),
    ("len", "The length of a list.", "len(config.layer_types)"),
    ("sum", "The sum of a list.", "sum([1, 2, 3])"),
    ("nonzero", "The positions in a list that do not hold 0.", "nonzero([0, 1, 1])  # [1, 2]"),
    ("letters", "A string as a list of its letters.", "letters(\"ab\")  # [\"a\", \"b\"]"),
    ("join", "A list of strings as one string.", "join([\"a\", \"b\"])  # \"ab\""),
    (
        "stage_counts",
        "How often a letter is in each stage of a pipeline that is spelled as Megatron spells it.",
        "stage_counts(\"Et|t*2L\", \"t\")  # [1, 2]",
    ),
    ("has", "When reading, whether some tensor's name ends so.", "has(\"q_norm.weight\")"),
    ("shape", "When reading, the shape that one rank has of a tensor.", "shape(\"embed.weight\")[0]"),
    ("given", "Whether the user's config or `--from-set` has a field.", "given(\"rope_theta\")"),
    ("degree", "The degree of an axis that the map declares.", "degree(\"etp\")"),
];

fn entries(namespace: Namespace) -> &'static [Entry] {
    match namespace {
        Namespace::Op => &OPERATIONS,
        Namespace::Value => &VALUES,
        _ => &[],
    }
}

pub fn names(namespace: Namespace) -> impl Iterator<Item = &'static str> {
    entries(namespace).iter().map(|(name, ..)| *name)
}

/// None, unless `operation` is built in.
pub fn parameters(operation: &str) -> Vec<&'static str> {
    let signature = SIGNATURES.iter().find(|(name, _)| *name == operation);
    signature.map_or(vec![], |(_, parameters)| parameters.iter().copied().filter(|name| *name != "*").collect())
}

/// In Markdown.
pub fn describe(namespace: Namespace, name: &str) -> Option<String> {
    let (_, meaning, example) = entries(namespace).iter().find(|(own, ..)| *own == name)?;
    let parameters = parameters(name);
    let title = if parameters.is_empty() { name.into() } else { format!("{name}({})", parameters.join(", ")) };
    Some(format!("**{title}**\n\n{meaning}\n\n{}", fenced("mapc", example)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compile::{BUILT_IN_NAMES, value::FUNCTIONS};

    #[test]
    fn every_name_of_the_language_is_described() {
        assert!(names(Namespace::Op).eq(SIGNATURES.map(|(name, _)| name)));
        assert!(names(Namespace::Value).eq(BUILT_IN_NAMES.into_iter().chain(FUNCTIONS)));
    }
}
