//! Decides which gaps between wanted bytes are read through, and which are skipped at the cost of another call.

use super::batch::Runs;
use super::task::{Source, Task};
use crate::view::Loop;

/// A page. Locally, one more call costs about as much as reading it.
pub const LOCAL: usize = 4096;
/// What one connection carries in the time that a request waits for its first byte.
pub const REMOTE: usize = 1 << 20;

/// The requests that a job may spend on skipping gaps. S3 serves 5,500 a second under one prefix.
const SPARE_REQUESTS: u64 = 8192;

/// The widest gap to read through in remote files, for a job that wants only a share of them.
///
/// It is the narrowest that the job can afford. The rows of a large model's column slices are millions, and a request
/// for each would take far longer than reading them whole.
pub fn for_a_share(tasks: &[&Task]) -> usize {
    let fewest = requests(tasks, REMOTE);
    let widths = std::iter::successors(Some(LOCAL), |gap| Some(gap * 4));
    let mut widths = widths.take_while(|gap| *gap < REMOTE);
    widths.find(|gap| requests(tasks, *gap) <= fewest.saturating_add(SPARE_REQUESTS)).unwrap_or(REMOTE)
}

fn requests(tasks: &[&Task], gap: usize) -> u64 {
    let mut total = 0u64;
    for piece in tasks.iter().flat_map(|task| task.tensors()).flat_map(|tensor| &tensor.view.pieces) {
        let size = piece.source.dtype.size();
        let mut loops = piece.loops.clone();
        loops.sort_unstable_by_key(|one| one.stride);
        let mut runs = Runs::one(0, size as usize);
        for Loop { extent, stride, .. } in loops {
            runs.repeat(extent as usize, (stride * size) as usize, gap);
        }
        // What a computed tensor reads is not known here, so it never has narrow gaps to itself.
        let is_computed = matches!(piece.source.data, Source::Computed(..));
        total = total.saturating_add(if is_computed && gap < REMOTE { u64::MAX } else { runs.count() as u64 });
    }
    total
}
