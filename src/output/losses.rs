//! The weight that quantising changed most, whichever worker or earlier run computed it.

use std::sync::{Arc, Mutex};

use crate::runtime::node::Node;
use crate::threads::lock;

/// A tensor's name, and its relative error.
pub type Loss = (String, f64);

pub struct Losses<'a> {
    nodes: &'a [Arc<Node>],
    of_others: Mutex<Option<Loss>>,
}

impl<'a> Losses<'a> {
    pub fn new(nodes: &'a [Arc<Node>]) -> Self {
        Self { nodes, of_others: Mutex::default() }
    }

    pub fn absorb(&self, loss: Option<&Loss>) {
        let mut known = lock(&self.of_others);
        *known = known.take().into_iter().chain(loss.cloned()).max_by(|a, b| a.1.total_cmp(&b.1));
    }

    /// A weight that other workers have parts of counts by this one's part.
    pub fn largest(&self) -> Option<Loss> {
        self.largest_among(|_| true)
    }

    /// While the work goes on, the first tiles of a weight say little of it.
    pub fn largest_so_far(&self) -> Option<Loss> {
        self.largest_among(Node::is_wholly_computed)
    }

    fn largest_among(&self, counts: impl Fn(&Node) -> bool) -> Option<Loss> {
        let own = self.nodes.iter().filter(|node| counts(node)).filter_map(|node| Some((node, node.relative_error()?)));
        let own = own.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(node, error)| (node.name.to_string(), error));
        own.into_iter().chain(lock(&self.of_others).clone()).max_by(|a, b| a.1.total_cmp(&b.1))
    }
}
