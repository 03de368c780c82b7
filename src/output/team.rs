//! Workers that share nothing but storage. Each keeps rewriting a small file with its state.
//!
//! The leader, rank 0, watches all the others, and they watch the leader. A state counts only once its file
//! has been seen to change, so those of an earlier attempt are ignored, and no clocks need agree.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::Job;
use super::losses::Loss;
use crate::error::{Error, Result};
use crate::io::{Coverage, Location};
use crate::threads::{self, lock};
use crate::{limits, text};

/// One of several processes that do a conversion together.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Worker {
    /// From 0.
    pub rank: u32,
    /// How many there are.
    pub count: u32,
}

impl Worker {
    /// The only one.
    pub const ALONE: Self = Self { rank: 0, count: 1 };

    /// As torchrun, Open MPI or Slurm has numbered this process.
    pub fn from_environment() -> Result<Self> {
        // A launcher that runs inside another comes first.
        let launchers = [
            ("RANK", "WORLD_SIZE"),
            ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
            ("PMI_RANK", "PMI_SIZE"),
            ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
            ("SLURM_PROCID", "SLURM_NTASKS"),
        ];
        let number = |name: &str| std::env::var(name).ok()?.trim().parse().ok();
        let found =
            launchers.iter().find_map(|(rank, count)| Some(Self { rank: number(rank)?, count: number(count)? }));
        let help = "start it with torchrun --no-python, srun or mpirun, or set RANK and WORLD_SIZE";
        found.ok_or_else(|| err!(Usage, "--distributed finds no rank in the environment").help(help))?.checked()
    }

    pub(crate) fn checked(self) -> Result<Self> {
        if self.rank >= self.count || u64::from(self.count) > limits::RANKS {
            bail!(Usage, "there is no worker {} among {}, or those are too many", self.rank, self.count);
        }
        Ok(self)
    }
}

/// For the leader, `Written` means that all is verified, and `InPlace` that it is published.
#[derive(Debug, Clone, Copy, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
pub enum Phase {
    #[default]
    Working,
    Written,
    InPlace,
    Left,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
struct State {
    job: String,
    /// Differs with every writing.
    beat: u64,
    phase: Phase,
    failure: Option<String>,
    largest_loss: Option<Loss>,
}

struct Peer {
    rank: u32,
    state: Option<State>,
    is_live: bool,
    changed: Instant,
}

pub struct Team<'a> {
    board: Location,
    job: Job<'a>,
    /// With the time at which it was last written.
    own: Mutex<(State, Option<Instant>)>,
    peers: Mutex<Vec<Peer>>,
    failure: Mutex<Option<Error>>,
}

impl<'a> Team<'a> {
    /// Runs `work` while keeping in touch. If a peer fails or falls silent, the job is cancelled with that cause.
    pub fn work<T>(board: Location, job: Job<'a>, work: impl FnOnce(&Self) -> Result<T>) -> Result<T> {
        let own = State { job: format!("{} of {}", job.id, job.worker.count), ..State::default() };
        let team = Self { board, job, own: (own, None).into(), peers: Mutex::default(), failure: Mutex::default() };
        if job.worker.count == 1 {
            return work(&team);
        }
        team.board.create_folder()?;
        let ranks = if job.worker.rank == 0 { 1..job.worker.count } else { 0..1 };
        *lock(&team.peers) =
            ranks.map(|rank| Peer { rank, state: team.read(rank), is_live: false, changed: Instant::now() }).collect();
        let is_over = AtomicBool::new(false);
        let outcome = std::thread::scope(|scope| {
            let watcher = scope.spawn(|| team.keep_in_touch(&is_over));
            let outcome = work(&team).map_err(|error| lock(&team.failure).clone().unwrap_or(error));
            if outcome.is_ok() && job.worker.rank == 0 {
                // The board can go only when all have read it. The result stands whether or not they do.
                drop(team.wait_for(Phase::Left));
            }
            is_over.store(true, Ordering::Relaxed);
            watcher.thread().unpark();
            outcome
        });
        match &outcome {
            Ok(_) if job.worker.rank == 0 => drop(team.board.remove()),
            Ok(_) => drop(team.announce(Phase::Left)),
            Err(error) => drop(team.update(|state| state.failure = Some(error.message().into()))),
        }
        outcome
    }

    fn file(&self, rank: u32) -> Location {
        self.board.join(&format!("worker-{rank}.json"))
    }

    fn read(&self, rank: u32) -> Option<State> {
        serde_json::from_slice(&self.file(rank).read(limits::CONFIG_BYTES).ok()?).ok()
    }

    fn update(&self, change: impl FnOnce(&mut State)) -> Result<()> {
        let (state, written) = &mut *lock(&self.own);
        change(state);
        (state.beat, *written) = (fastrand::u64(..), Some(Instant::now()));
        self.file(self.job.worker.rank).write(serde_json::json!(*state).to_string().as_bytes(), false)
    }

    pub fn announce(&self, phase: Phase) -> Result<()> {
        if self.job.worker.count == 1 {
            return Ok(());
        }
        let loss = self.job.losses.largest();
        self.update(|state| (state.phase, state.largest_loss) = (phase, loss))
    }

    fn report_of(&self, rank: u32) -> Location {
        self.board.join(&format!("read-by-{rank}.json"))
    }

    /// Tells the leader what this worker has read. That grows with the input, so it is no part of the state.
    pub fn report(&self, coverage: &Coverage) -> Result<()> {
        self.report_of(self.job.worker.rank).write(&serde_json::to_vec(coverage).unwrap_or_default(), false)
    }

    /// On the leader, once all have written their files.
    pub fn absorb_reports(&self) -> Result<()> {
        let absorb = |rank: &u32| {
            let file = self.report_of(*rank);
            let coverage = serde_json::from_slice(&file.read(limits::STATE_BYTES)?);
            self.job
                .inputs
                .absorb(&coverage.map_err(|error| err!(Io, "cannot read {file}: {error}").help("run again"))?);
            Ok(())
        };
        threads::map(&(1..self.job.worker.count).collect::<Vec<_>>(), absorb).map(drop)
    }

    fn keep_in_touch(&self, is_over: &AtomicBool) {
        let second = Duration::from_secs(1);
        let pause = Duration::from_millis(20 * u64::from(self.job.worker.count)).min(self.job.timeout / 10).min(second);
        // Object storage charges for each request, and some refuse more than one write of an object in a second.
        let (pause, beat) =
            if self.board.as_path().is_some() { (pause, Duration::ZERO) } else { (pause.max(second / 4), second) };
        while !is_over.load(Ordering::Relaxed) {
            let written = lock(&self.own).1;
            if written.is_none_or(|written| written.elapsed() >= beat) {
                // A beat that storage drops is made up for by the next.
                drop(self.update(|_| ()));
            }
            if let Err(error) = self.watch() {
                *lock(&self.failure) = Some(error);
                return self.job.resources.progress.cancel();
            }
            std::thread::park_timeout(pause);
        }
    }

    fn watch(&self) -> Result<()> {
        let ranks: Vec<u32> = lock(&self.peers).iter().map(|peer| peer.rank).collect();
        let (states, job) = (threads::map(&ranks, |rank| Ok(self.read(*rank)))?, lock(&self.own).0.job.clone());
        let mut peers = lock(&self.peers);
        for (peer, state) in peers.iter_mut().zip(states) {
            let Some(state) = state.filter(|state| Some(state) != peer.state.as_ref()) else { continue };
            if let Some(failure) = &state.failure {
                bail!(Io, "worker {} failed: {failure}", peer.rank);
            }
            if state.job != job {
                return Err(err!(Usage, "worker {} has another plan, input or worker count", peer.rank)
                    .help("give every worker the same command and paths"));
            }
            (peer.state, peer.is_live, peer.changed) = (Some(state), true, Instant::now());
        }
        let is_silent = |peer: &&Peer| peer.changed.elapsed() > self.job.timeout && !peer.has_reached(Phase::Left);
        let silent: Vec<String> = peers.iter().filter(is_silent).map(|peer| format!("worker {}", peer.rank)).collect();
        if silent.is_empty() {
            return Ok(());
        }
        Err(err!(
            Timeout,
            "there has been no sign of {} for {} s",
            text::list(silent, 16),
            self.job.timeout.as_secs_f64()
        )
        .help("it died, never started, or does not see this storage; run again, and finished files are kept"))
    }

    /// Waits until all whom this worker watches have reached `phase`.
    pub fn wait_for(&self, phase: Phase) -> Result<()> {
        loop {
            let peers = lock(&self.peers);
            if peers.iter().all(|peer| peer.has_reached(phase)) {
                for state in peers.iter().filter_map(|peer| peer.state.as_ref()) {
                    self.job.losses.absorb(state.largest_loss.as_ref());
                }
                return Ok(());
            }
            drop(peers);
            self.job.resources.progress.check()?;
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

impl Peer {
    fn has_reached(&self, phase: Phase) -> bool {
        self.is_live && self.state.as_ref().is_some_and(|state| state.phase >= phase)
    }
}
