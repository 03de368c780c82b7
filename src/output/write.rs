//! Fills local files with their tensors, in one run of the runtime, and finishes each as soon as it is full.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use crate::error::Result;
use crate::format::{self, Part};
use crate::io::{Checksum, local};
use crate::runtime::{self, Resources, Target, Task};

/// Is told that a file has its name, and its CRC if all of its tensors have checksums.
pub type Finished<'a> = Box<dyn Fn(Option<u32>) -> Result<()> + Send + Sync + 'a>;

pub struct Pending<'a> {
    parts: Vec<Part>,
    /// Its name while it is written, and afterwards.
    paths: [PathBuf; 2],
    sync: bool,
    finished: Finished<'a>,
    writer: OnceLock<Result<local::Writer>>,
    remaining: AtomicU64,
}

impl<'a> Pending<'a> {
    pub fn new(parts: &[Part], paths: [PathBuf; 2], sync: bool, with_crc: bool, finished: Finished<'a>) -> Self {
        let mut parts = parts.to_vec();
        let mut remaining = 0;
        for part in &mut parts {
            if let Part::Tensor(tensor, checksum) = part {
                remaining += tensor.bytes();
                *checksum = checksum.take().or(with_crc.then(Arc::default));
            }
        }
        Self { parts, paths, sync, finished, writer: OnceLock::new(), remaining: remaining.into() }
    }

    fn writer(&self) -> Result<&local::Writer> {
        let create = || local::Writer::create(&self.paths[0], format::size_of(&self.parts), self.sync);
        self.writer.get_or_init(create).as_ref().map_err(Clone::clone)
    }

    fn placed(&self) -> impl Iterator<Item = (u64, &Part)> {
        self.parts.iter().scan(0, |offset, part| Some((std::mem::replace(offset, *offset + part.size()), part)))
    }

    fn tasks(&self) -> impl Iterator<Item = Task<'_>> {
        self.placed().filter_map(move |(start, part)| {
            let Part::Tensor(tensor, checksum) = part else { return None };
            let sink = move |bytes: &[u8], offset: u64| {
                checksum.iter().for_each(|checksum| _ = checksum.record(bytes, offset, usize::MAX));
                self.writer()?.write_at(bytes, start + offset)?;
                if self.remaining.fetch_sub(bytes.len() as u64, Ordering::AcqRel) == bytes.len() as u64 {
                    self.finish()
                } else {
                    Ok(())
                }
            };
            Some(Task::Write { tensor: tensor.clone(), target: Target::Sink(Box::new(sink)) })
        })
    }

    /// Writes all that lies between the tensors, now that their checksums are known.
    fn finish(&self) -> Result<()> {
        let (writer, whole, size) = (self.writer()?, Checksum::default(), format::size_of(&self.parts));
        let mut framing = Vec::new();
        let flush = |framing: &mut Vec<u8>, end: u64| {
            let (bytes, start) = (&framing[..], end - framing.len() as u64);
            whole.record(bytes, start, usize::MAX);
            writer.write_at(bytes, start).map(|()| framing.clear())
        };
        for (start, part) in self.placed().filter(|(_, part)| part.size() > 0) {
            framing.extend_from_slice(&part.framing()?.unwrap_or_default());
            if let Part::Tensor(tensor, checksum) = part {
                flush(&mut framing, start)?;
                let crc = checksum.as_ref().and_then(|checksum| checksum.whole(tensor.bytes()));
                crc.into_iter().for_each(|crc| whole.add((start, start + tensor.bytes(), crc)));
            }
        }
        flush(&mut framing, size)?;
        writer.finish(&self.paths[1])?;
        (self.finished)(whole.whole(size))
    }
}

/// Writes `files`, and runs `checks` with them, so that bytes that both need are read once.
pub fn write_all(files: &[Pending], checks: Vec<Task>, resources: &Resources) -> Result<()> {
    let without_tensors: Vec<&Pending> =
        files.iter().filter(|file| file.remaining.load(Ordering::Relaxed) == 0).collect();
    let mut tasks: Vec<Task> = checks;
    tasks.extend(files.iter().flat_map(Pending::tasks));
    resources.progress.expect(tasks.iter().map(Task::bytes).sum());
    runtime::run(&tasks, resources)?;
    without_tensors.into_iter().try_for_each(Pending::finish)
}

/// One file on its own, which appears whole or not at all.
pub fn write_file(location: &crate::io::Location, parts: &[Part], sync: bool, resources: &Resources) -> Result<()> {
    let write = |path: &Path| {
        local::check_space(local::parent(path), format::size_of(parts))?;
        let temporary = path.with_extension("partial");
        let file = Pending::new(parts, [temporary.clone(), path.into()], sync, false, Box::new(|_| Ok(())));
        write_all(&[file], vec![], resources).inspect_err(|_| drop(local::remove(&temporary)))
    };
    match location {
        crate::io::Location::Local(path) => write(path),
        #[cfg(feature = "s3")]
        crate::io::Location::Object(key) => super::upload::write_file(key, parts, resources),
        #[cfg(feature = "hub")]
        crate::io::Location::Hub(_) => Err(location.read_only()),
    }
}
