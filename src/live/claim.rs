//! Lets one process at a time finish a save. The others do not block, and a claim ends with its process.

use std::fs::{File, TryLockError};

use crate::error::Result;
use crate::io::Location;
use crate::store::save::FINISHING;

/// One process's attempts at one save.
#[derive(Default)]
pub struct Claimant {
    #[cfg(feature = "s3")]
    lease: lease::Lease,
}

impl Claimant {
    /// Does `work`, or nothing if another process is at it. Storage without locks goes without.
    pub fn attempt<T>(&mut self, folder: &Location, work: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
        match folder {
            Location::Local(folder) => {
                let lock = File::options().create(true).append(true).open(folder.join(FINISHING));
                let is_held = lock.as_ref().is_ok_and(|lock| matches!(lock.try_lock(), Err(TryLockError::WouldBlock)));
                if is_held { Ok(None) } else { work().map(Some) }
            }
            #[cfg(feature = "s3")]
            Location::Object(folder) => self.lease.attempt(folder, work),
            #[cfg(feature = "hub")]
            Location::Hub(_) => Err(folder.read_only()),
        }
    }
}

/// In object storage, the claim is an object that only one can create, and that its holder keeps rewriting. Once it stands
/// still, the next in a numbered series takes its place. No clocks need agree.
#[cfg(feature = "s3")]
mod lease {
    use std::sync::mpsc::{self, RecvTimeoutError};
    use std::time::{Duration, Instant};

    use crate::error::Result;
    use crate::io::Location;
    use crate::io::objects::Key;

    const BEAT: Duration = Duration::from_secs(2);
    const EXPIRY: Duration = Duration::from_secs(30);

    #[derive(Default)]
    pub struct Lease {
        number: u32,
        /// What another's claim held, and since when.
        seen: Option<(Vec<u8>, Instant)>,
    }

    impl Lease {
        pub fn attempt<T>(&mut self, folder: &Key, work: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
            let (key, beat) = (folder.join(&format!("{}-{}", super::FINISHING, self.number)), || {
                fastrand::u64(..).to_string().into()
            });
            if !key.create(beat()).unwrap_or(true) {
                let held = Location::Object(key).read(64).unwrap_or_default();
                match &self.seen {
                    Some((same, since)) if *same == held && since.elapsed() < EXPIRY => {}
                    Some((same, _)) if *same == held => (self.number, self.seen) = (self.number + 1, None),
                    _ => self.seen = Some((held, Instant::now())),
                }
                return Ok(None);
            }
            let outcome = std::thread::scope(|scope| {
                let ((_until_done, done), key) = (mpsc::channel::<()>(), &key);
                scope.spawn(move || {
                    while done.recv_timeout(BEAT) == Err(RecvTimeoutError::Timeout) {
                        drop(key.put(beat()));
                    }
                });
                work()
            });
            drop(key.remove());
            outcome.map(Some)
        }
    }
}
