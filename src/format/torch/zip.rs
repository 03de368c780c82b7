//! The zip container. An entry's position is looked up when it is first read, so unused entries cost nothing.

use std::collections::HashMap;
use std::io::{self, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, OnceLock};

use rawzip::{CompressionMethod, ReaderAt, ZipArchive, ZipArchiveEntryWayfinder, ZipLocator};

use super::damaged;
use crate::error::{Error, Result};
use crate::io::{Blob, Inputs, check_range};
use crate::limits;
use crate::threads::lock;

const ENTRY_HEADER_BYTES: usize = 30;

struct Reader(Arc<dyn Blob>);

impl ReaderAt for Reader {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let length = buffer.len().min(self.0.size().saturating_sub(offset) as usize);
        let outcome = match length {
            0 => Ok(()),
            // An entry's own header is followed by its values, which may not be wanted.
            1..=ENTRY_HEADER_BYTES => self.0.read_at(&mut buffer[..length], offset),
            _ => self.0.peek_at(&mut buffer[..length], offset),
        };
        outcome.map_err(io::Error::other)?;
        Ok(length)
    }
}

/// What the entries of one archive share.
struct Shared {
    zip: ZipArchive<Reader>,
    blob: Arc<dyn Blob>,
    /// A temporary file that deflated entries are unpacked into.
    spool: Mutex<Option<Arc<std::fs::File>>>,
}

#[derive(Clone, Copy)]
struct Record {
    way: ZipArchiveEntryWayfinder,
    crc: u32,
    is_deflated: bool,
}

pub struct Archive {
    shared: Arc<Shared>,
    /// By name, without the archive's folder.
    records: HashMap<String, Record>,
    pickle: Option<Vec<u8>>,
}

/// A failure of storage as it is, and anything else as damage.
fn explain(blob: &dyn Blob, error: &rawzip::Error, cause: &str) -> Error {
    let rawzip::ErrorKind::IO(io) = error.kind() else { return damaged(blob, cause) };
    io.get_ref().and_then(|inner| inner.downcast_ref::<Error>()).cloned().unwrap_or_else(|| damaged(blob, cause))
}

impl Archive {
    pub fn open(blob: &Arc<dyn Blob>) -> Result<Self> {
        let mut buffer = vec![0; 16 << 10];
        let located = ZipLocator::new().max_search_space(1 << 17).locate_in_reader(
            Reader(blob.clone()),
            &mut buffer[..2048],
            blob.size(),
        );
        let truncated = "it is truncated, for the zip directory at its end is missing";
        let zip = located.map_err(|(_, error)| explain(&**blob, &error, truncated))?;
        let (mut entries, mut records) = (zip.entries(&mut buffer), HashMap::new());
        while let Some(entry) =
            entries.next_entry().map_err(|error| explain(&**blob, &error, "its zip directory is unreadable"))?
        {
            let path = String::from_utf8_lossy(entry.file_path().as_ref()).into_owned();
            let Some((_, name)) = path.split_once('/').filter(|(folder, _)| !entry.is_dir() && *folder != "__MACOSX")
            else {
                continue;
            };
            let is_deflated = entry.compression_method() == CompressionMethod::DEFLATE;
            let (packed, size) = (entry.compressed_size_hint(), entry.uncompressed_size_hint());
            let is_stored = entry.compression_method() == CompressionMethod::STORE && packed == size;
            // Deflate shrinks data by 1,032 times at most.
            if packed > blob.size() || !(is_stored || is_deflated && size / 1040 <= packed) {
                return Err(damaged(
                    &**blob,
                    format!("{name} has an impossible size, or a compression that torch does not use"),
                ));
            }
            let record = Record { way: entry.wayfinder(), crc: entry.crc32(), is_deflated };
            if records.insert(name.to_owned(), record).is_some() {
                return Err(damaged(&**blob, format!("it has {name} twice")));
            }
            if records.len() > limits::TENSORS {
                return Err(limits::exceeded(blob.name(), format!("{} entries in an archive", limits::TENSORS)));
            }
        }
        Ok(Self {
            shared: Arc::new(Shared { zip, blob: blob.clone(), spool: Mutex::default() }),
            records,
            pickle: None,
        })
    }

    fn entry(&self, name: &str) -> Option<Entry> {
        let record = *self.records.get(name)?;
        Some(Entry {
            name: format!("{} ({name})", self.shared.blob.name()),
            shared: self.shared.clone(),
            record,
            place: OnceLock::new(),
        })
    }

    fn read(&self, name: &str, limit: u64) -> Result<Option<Vec<u8>>> {
        let Some(entry) = self.entry(name) else { return Ok(None) };
        let bytes = (&entry as &dyn Blob).read_all(limit)?;
        if entry.record.crc != 0 && entry.record.crc != crc32fast::hash(&bytes) {
            return Err(damaged(&entry, "its checksum (CRC) is wrong"));
        }
        Ok(Some(bytes))
    }

    pub fn pickle(&self) -> Result<Vec<u8>> {
        let name = self.shared.blob.name();
        if self.records.get("byteorder").is_some_and(|record| record.way.uncompressed_size_hint() == "big".len() as u64)
        {
            return Err(err!(Checkpoint, "{name} was saved on a big-endian machine")
                .help("load and save it with torch on a little-endian one"));
        }
        self.read("data.pkl", limits::PICKLE_BYTES)?.ok_or_else(|| {
            err!(Checkpoint, "{name} is an archive without data.pkl: the save failed before any weight was written")
                .note("the usual cause is \"cannot pickle ProcessGroup\", from a tensor that carries its process group as an attribute")
                .help("save again: upgrade ColossalAI to 0.3.5 or later, or save `p.data` for each parameter")
        })
    }

    /// Remembers the pickle's bytes for [`Self::pickle_is`].
    pub fn keeping(self, pickle: Option<Vec<u8>>) -> Self {
        Self { pickle, ..self }
    }

    pub fn pickle_is(&self, bytes: &[u8]) -> bool {
        self.pickle.as_deref() == Some(bytes)
    }

    /// A CRC of zero means that torch was told not to compute one.
    pub fn storage(&self, key: &str, inputs: &Inputs) -> Option<Arc<dyn Blob>> {
        let entry = self.entry(&format!("data/{key}"))?;
        Some(match entry.record.crc {
            0 => Arc::new(entry),
            crc => inputs.checked(Arc::new(entry), crc),
        })
    }
}

struct Entry {
    name: String,
    shared: Arc<Shared>,
    record: Record,
    /// Where it starts: in the archive, or in the spool.
    place: OnceLock<Result<(u64, Option<Arc<std::fs::File>>)>>,
}

impl Entry {
    fn locate(&self) -> Result<(u64, Option<Arc<std::fs::File>>)> {
        let entry = self
            .shared
            .zip
            .get_entry(self.record.way)
            .map_err(|error| explain(self, &error, "its zip header is unreadable"))?;
        if !self.record.is_deflated {
            return Ok((entry.compressed_data_range().0, None));
        }
        let spool_failed = |error| {
            Error::io("unpack a compressed entry in", &std::env::temp_dir(), error)
                .help("set TMPDIR to a folder with room")
        };
        let mut slot = lock(&self.shared.spool);
        let spool = slot.clone().map_or_else(|| tempfile::tempfile().map(Arc::new), Ok).map_err(spool_failed)?;
        *slot = Some(spool.clone());
        let start = (&*spool).seek(io::SeekFrom::End(0)).map_err(spool_failed)?;
        let (mut inflater, mut buffer) = (flate2::read::DeflateDecoder::new(entry.reader()), vec![0; 1 << 16]);
        for offset in (0..self.size()).step_by(buffer.len()) {
            let chunk = &mut buffer[..(self.size() - offset).min(1 << 16) as usize];
            inflater.read_exact(chunk).map_err(|error| damaged(self, error))?;
            (&*spool).write_all(chunk).map_err(spool_failed)?;
        }
        Ok((start, Some(spool)))
    }
}

impl Blob for Entry {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.record.way.uncompressed_size_hint()
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        check_range(self, offset, buffer.len() as u64)?;
        match self.place.get_or_init(|| self.locate()).as_ref().map_err(Clone::clone)? {
            (start, None) => self.shared.blob.read_at(buffer, start.saturating_add(offset)),
            (start, Some(spool)) => spool
                .read_exact_at(buffer, start + offset)
                .map_err(|error| Error::io("read", &std::env::temp_dir(), error)),
        }
    }

    fn is_remote(&self) -> bool {
        !self.record.is_deflated && self.shared.blob.is_remote()
    }
}
