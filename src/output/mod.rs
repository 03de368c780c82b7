//! All or nothing: writes a job's files where nobody sees them, verifies, and only then puts them in place.

mod earlier;
mod folder;
mod guard;
mod losses;
#[cfg(feature = "s3")]
mod parts;
mod receipt;
mod staging;
mod team;
#[cfg(feature = "s3")]
mod upload;
mod write;

use std::time::Duration;

pub use earlier::{Earlier, manifest};
pub use guard::{check, check_file, spare};
pub use losses::Losses;
pub use team::Worker;
pub use write::write_file;

use crate::error::{Error, ErrorKind, Result};
use crate::io::{Inputs, Location};
use crate::runtime::{Resources, Task};
use crate::store::OutputFile;
use team::{Phase, Team};

/// The end of the name of a folder with unfinished work.
const PARTIAL: &str = ".mapc-partial";

/// What may be at the destination already.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Replace {
    Nothing,
    /// One earlier checkpoint, all of which goes.
    Checkpoint,
    /// Anything. Only an earlier model's weights go, with the training state that mapc kept beside them.
    Weights,
}

#[derive(Clone, Copy)]
pub struct Job<'a> {
    /// Equal for runs whose files are interchangeable.
    pub id: &'a str,
    /// The last makes the checkpoint loadable.
    pub files: &'a [OutputFile],
    /// The destination is that of the one file, and no folder for it.
    pub is_one_file: bool,
    pub inputs: &'a Inputs,
    pub losses: &'a Losses<'a>,
    pub replace: Replace,
    /// What was at the destination when the job began.
    pub earlier: &'a Earlier,
    pub sync: bool,
    pub worker: Worker,
    pub timeout: Duration,
    pub resources: &'a Resources,
}

impl Job<'_> {
    /// Where one file is nearly everything, there is nothing to resume, and no receipt is worth making.
    fn is_resumable(&self) -> bool {
        let sizes: Vec<u64> = self.files.iter().map(OutputFile::size).collect();
        self.worker.count > 1 || sizes.iter().max().is_some_and(|largest| *largest < sizes.iter().sum::<u64>() / 10 * 9)
    }
}

trait Destination {
    /// Where workers leave word for each other.
    fn board(&self) -> Location;

    /// Writes those of the job's files out of sight, runs `checks`, and returns how many an earlier run had finished.
    fn write(&mut self, files: &[usize], checks: Vec<Task>) -> Result<usize>;

    /// On the leader, once everything is verified: sees that the destination is as it was, and stops an old
    /// checkpoint there from loading with new files.
    fn make_way(&mut self) -> Result<()>;

    /// Puts this worker's files where the leader can publish them.
    fn hand_over(&mut self) -> Result<()> {
        Ok(())
    }

    fn publish(&mut self) -> Result<()>;

    /// Removes the unfinished work, or with `keep_finished` says what was kept of it.
    fn clean_up(&mut self, keep_finished: bool) -> Option<String>;
}

/// Returns how many files were kept from an earlier run.
pub fn deliver(job: Job, checks: Vec<Task>, location: &Location) -> Result<usize> {
    let mut destination: Box<dyn Destination> = match location {
        Location::Local(path) => Box::new(staging::Staging::begin(job, path)?),
        #[cfg(feature = "s3")]
        Location::Object(key) => Box::new(upload::Uploads::new(job, key.clone())),
        #[cfg(feature = "hub")]
        Location::Hub(_) => return Err(location.read_only()),
    };
    let Worker { rank, count } = job.worker;
    let checks = checks.into_iter().skip(rank as usize).step_by(count as usize).collect();
    let outcome = Team::work(destination.board(), job, |team| cooperate(job, checks, &mut *destination, team));
    match outcome {
        Ok(reused) => {
            if rank == 0 {
                destination.clean_up(false);
            }
            Ok(reused)
        }
        // Other workers may still be using the folder, and an interrupted run is worth resuming.
        Err(error) => Err(destination
            .clean_up(count > 1 || error.kind() == ErrorKind::Interrupted)
            .into_iter()
            .fold(error, Error::note)),
    }
}

fn cooperate(job: Job, checks: Vec<Task>, destination: &mut dyn Destination, team: &Team) -> Result<usize> {
    let reused = destination.write(&share(job.files, job.worker), checks)?;
    job.inputs.check_unchanged()?;
    if job.worker.rank > 0 {
        team.report(&job.inputs.coverage())?;
        team.announce(Phase::Written)?;
        team.wait_for(Phase::Written)?;
        destination.hand_over()?;
        team.announce(Phase::InPlace)?;
        return team.wait_for(Phase::InPlace).map(|()| reused);
    }
    team.wait_for(Phase::Written)?;
    team.absorb_reports()?;
    job.inputs.verify_checksums()?;
    job.inputs.check_unchanged()?;
    job.resources.progress.check()?;
    destination.make_way()?;
    team.announce(Phase::Written)?;
    destination.hand_over()?;
    team.wait_for(Phase::InPlace)?;
    destination.publish()?;
    team.announce(Phase::InPlace).map(|()| reused)
}

/// This worker's files: each goes, largest first, to whoever has least. The last is the leader's.
fn share(files: &[OutputFile], worker: Worker) -> Vec<usize> {
    let sizes: Vec<u64> = files.iter().map(OutputFile::size).collect();
    let mut order: Vec<usize> = (0..files.len()).collect();
    order.sort_by_key(|&index| (index + 1 != files.len(), std::cmp::Reverse(sizes[index])));
    let mut loads: std::collections::BTreeSet<(u64, u32)> = (0..worker.count).map(|rank| (0, rank)).collect();
    order.retain(|&index| {
        let (load, rank) = loads.pop_first().unwrap_or_default();
        loads.insert((load + sizes[index], rank));
        rank == worker.rank
    });
    order.sort_unstable();
    order
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn workers_get_whole_files_balanced_by_bytes() {
        let files = [90, 10, 50, 40, 60, 50, 1].map(|size| OutputFile::bytes("", vec![0; size]));
        let shares = [0, 1, 2].map(|rank| share(&files, Worker { rank, count: 3 }));
        assert_eq!(shares, [vec![2, 5, 6], vec![0, 1], vec![3, 4]]);
    }
}
