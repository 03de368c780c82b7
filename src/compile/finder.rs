//! Finds the few of many templates that may match a name, so that a map's cost does not multiply rules by tensors.

use aho_corasick::AhoCorasick;
use foldhash::HashMap;
use indexmap::IndexMap;
use smallvec::SmallVec;

use super::template::{Segment, Template};

/// It searches a name for each template's most telling text, which is the one that the fewest others have.
pub struct Finder {
    texts: Option<AhoCorasick>,
    /// For each of the texts, the positions of the templates that go by it.
    owners: Vec<Vec<usize>>,
    /// The templates that are tried on every name.
    always: Vec<usize>,
}

fn texts_of(template: &Template) -> impl Iterator<Item = &str> {
    template.0.iter().filter_map(|segment| match segment {
        Segment::Text(text) if !text.is_empty() => Some(text.as_str()),
        _ => None,
    })
}

impl Finder {
    pub fn new(templates: &[&Template]) -> Self {
        let mut counts = HashMap::<&str, usize>::default();
        for text in templates.iter().flat_map(|template| texts_of(template)) {
            *counts.entry(text).or_default() += 1;
        }
        let (mut owners, mut always) = (IndexMap::<&str, Vec<usize>>::new(), Vec::new());
        for (position, template) in templates.iter().enumerate() {
            match texts_of(template).min_by_key(|text| (counts[text], std::cmp::Reverse(text.len()))) {
                Some(text) => owners.entry(text).or_default().push(position),
                None => always.push(position),
            }
        }
        // So few are quicker to try than to search for.
        let texts = if templates.len() > 8 { AhoCorasick::new(owners.keys()).ok() } else { None };
        if texts.is_none() {
            always = (0..templates.len()).collect();
        }
        Self { texts, owners: owners.into_values().collect(), always }
    }

    /// The positions, in order, of some templates. No other matches `name`.
    pub fn candidates(&self, name: &str) -> SmallVec<[usize; 8]> {
        let mut positions = SmallVec::from_slice(&self.always);
        if let Some(texts) = &self.texts {
            for found in texts.find_overlapping_iter(name) {
                positions.extend_from_slice(&self.owners[found.pattern()]);
            }
            positions.sort_unstable();
            positions.dedup();
        }
        positions
    }
}
