//! Patterns with named axes, such as `(h t two) ... -> (h two t) ...`, as reshape, permute, reshape.

use std::collections::HashMap;

use crate::error::Result;
use crate::text;

const ELLIPSIS: &str = "...";

/// Each axis of a tensor, as the named axes that it is made of.
type Groups = Vec<Vec<String>>;

#[derive(Debug, Clone, PartialEq)]
pub struct Rearrangement {
    from: Groups,
    to: Groups,
    sizes: HashMap<String, u64>,
}

pub struct Recipe {
    pub unfolded: Vec<u64>,
    pub order: Vec<usize>,
    pub folded: Vec<u64>,
}

impl Rearrangement {
    pub fn parse(pattern: &str, sizes: HashMap<String, u64>) -> Result<Self> {
        let Some((from, to)) = pattern.split_once("->") else {
            return Err(err!(Map, "the pattern has no `->`").help("write it like \"(a b) c -> (b a) c\""));
        };
        let (from, to) = (groups(from)?, groups(to)?);
        let names = || from.iter().chain(&to).flatten();
        for name in names() {
            if [&from, &to].iter().any(|side| side.iter().flatten().filter(|other| *other == name).count() != 1) {
                bail!(Map, "the axis `{name}` must be on each side of the pattern once");
            }
        }
        if let Some(unknown) = sizes.keys().find(|key| !names().any(|name| name == *key)) {
            let help = text::suggest(unknown, from.iter().flatten().map(String::as_str));
            return Err(err!(Map, "the pattern has no axis `{unknown}`").help(help));
        }
        Ok(Self { from, to, sizes })
    }

    pub fn inverse(self) -> Self {
        Self { from: self.to, to: self.from, sizes: self.sizes }
    }

    pub fn recipe(&self, shape: &[u64]) -> Result<Recipe> {
        let has_ellipsis = self.from.iter().flatten().any(|name| name == ELLIPSIS);
        let named = self.from.len() - usize::from(has_ellipsis);
        if shape.len() < named || !has_ellipsis && shape.len() > named {
            bail!(Map, "the pattern has {named} axes on this side, and the tensor has {}", shape.len());
        }
        let spell_out = |groups: &Groups| -> Groups {
            let extra = || (0..shape.len() - named).map(|axis| vec![format!("{ELLIPSIS}{axis}")]);
            groups
                .iter()
                .flat_map(|group| if *group == [ELLIPSIS] { extra().collect() } else { vec![group.clone()] })
                .collect()
        };
        let (from, to, mut sizes) = (spell_out(&self.from), spell_out(&self.to), self.sizes.clone());
        for (group, &length) in from.iter().zip(shape) {
            let known = group
                .iter()
                .filter_map(|name| sizes.get(name))
                .fold(1u64, |product, size| product.saturating_mul(*size));
            let given =
                || text::list(group.iter().filter_map(|name| Some(format!("{name}={}", self.sizes.get(name)?))), 8);
            match group.iter().filter(|name| !sizes.contains_key(*name)).collect::<Vec<_>>()[..] {
                [] if known == length => {}
                [open] if known > 0 && length.is_multiple_of(known) => drop(sizes.insert(open.clone(), length / known)),
                [first, second, ..] => {
                    return Err(err!(Map, "cannot tell how an axis of {length} divides into ({})", group.join(" "))
                        .help(format!("give the size of `{first}` or `{second}`, as in {first}=...")));
                }
                _ => bail!(Map, "cannot divide an axis of {length} into ({}) with {}", group.join(" "), given()),
            }
        }
        let flat: Vec<&String> = from.iter().flatten().collect();
        let unfolded: Vec<u64> = flat.iter().map(|name| sizes[*name]).collect();
        crate::limits::elements(&unfolded)?;
        Ok(Recipe {
            unfolded,
            order: to.iter().flatten().filter_map(|name| flat.iter().position(|other| *other == name)).collect(),
            folded: to.iter().map(|group| group.iter().map(|name| sizes[name]).product()).collect(),
        })
    }
}

fn groups(side: &str) -> Result<Groups> {
    let (mut groups, mut open) = (Groups::new(), None::<Vec<String>>);
    for token in side.replace('(', " ( ").replace(')', " ) ").split_whitespace().take(1000) {
        let is_name = token.starts_with(|c: char| c.is_alphabetic() || c == '_')
            && token.chars().all(|c| c.is_alphanumeric() || c == '_');
        match (token, &mut open) {
            ("(", None) => open = Some(vec![]),
            (")", Some(_)) => groups.extend(open.take()),
            ("1", None) => groups.push(vec![]),
            (_, Some(group)) if is_name => group.push(token.into()),
            (_, None) if is_name || token == ELLIPSIS => groups.push(vec![token.into()]),
            _ => {
                return Err(err!(Map, "`{token}` cannot stand there in a pattern")
                    .help("a pattern has names, groups of names in brackets, `1` and `...`; give a size as two=2"));
            }
        }
    }
    if open.is_some() || groups.iter().flatten().count() > 2 * crate::limits::AXES {
        bail!(Map, "the pattern has an open bracket, or too many axes");
    }
    Ok(groups)
}
