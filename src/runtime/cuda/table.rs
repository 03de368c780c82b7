//! Sorts moves into one table for each kernel.

use std::collections::BTreeMap;

use super::entry::{AXES, Entry, Kernel};
use crate::error::Result;
use crate::runtime::batch::Move;

/// The kernel counts an entry's units in 31 bits, and a unit may be a byte. Addresses have 64.
const MOST_BYTES: usize = (1 << 31) - 1;

/// What one launch does.
#[derive(Default)]
pub struct Table {
    pub entries: Vec<Entry>,
    pub blocks: u32,
}

#[derive(Default)]
pub struct Tables(BTreeMap<Kernel, Vec<Entry>>);

impl Tables {
    /// `buffers` are the addresses of the input and output buffers. With `flag`, it is a [check](super::check).
    pub fn add(&mut self, movement: &Move, buffers: (usize, usize), flag: Option<u32>) -> Result<()> {
        let bytes = movement.elements() * movement.sizes().0;
        if movement.axes.len() >= AXES || bytes > MOST_BYTES {
            let extent = if movement.axes.len() >= AXES { 1 } else { MOST_BYTES / (bytes / movement.axes[0].extent) };
            // Parts of a round length stay as well aligned as the whole.
            let extent = 1 << extent.max(1).ilog2();
            return movement.chunks(0, extent).try_for_each(|part| self.add(&part, buffers, flag));
        }
        let (from, to) = (movement.from.address(buffers.0, buffers.1), movement.to.address(buffers.0, buffers.1));
        let (kernel, entry) = Entry::new(movement, from, to, flag)?;
        let entries = self.0.entry(kernel).or_default();
        if !entries.last_mut().is_some_and(|last| last.interleave(&entry, kernel)) {
            entries.push(entry);
        }
        Ok(())
    }

    /// Gives each entry its blocks. The tables may run in any order, since no two moves write the same bytes.
    pub fn finish(self) -> Vec<(Kernel, Table)> {
        let mut tables = Vec::new();
        for (kernel, mut entries) in self.0 {
            let mut blocks = 0;
            for entry in &mut entries {
                entry.first_block = blocks;
                blocks += entry.blocks(kernel);
            }
            tables.push((kernel, Table { entries, blocks }));
        }
        tables
    }
}
