//! Local files. Any number can be in use: descriptors come from a pool that stays under the process's limit.

use std::fs::{self, Metadata, OpenOptions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, Mutex};

use indexmap::IndexMap;

use super::{Blob, File, changed, check_range};
use crate::error::{Error, Result};
use crate::text;
use crate::threads::lock;

/// Longer writes make Linux take huge pages for its cache, which are slow to get, and hold the file's lock for longer.
const LONGEST_WRITE: usize = 512 << 10;

static POOL: LazyLock<Mutex<IndexMap<u64, Arc<fs::File>>>> = LazyLock::new(Mutex::default);
static POOL_SIZE: LazyLock<usize> = LazyLock::new(|| {
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
    (limit.unwrap_or(u64::MAX) / 4).clamp(4, 4096) as usize
});

/// A file that is opened again whenever the pool has had to close it.
struct Handle {
    id: u64,
    path: PathBuf,
}

impl Handle {
    fn new(path: &Path) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self { id: NEXT.fetch_add(1, Ordering::Relaxed), path: path.into() }
    }

    fn get(&self, open: impl FnOnce() -> Result<fs::File>) -> Result<Arc<fs::File>> {
        if let Some(file) = lock(&POOL).get(&self.id) {
            return Ok(file.clone());
        }
        let file = Arc::new(open()?);
        let mut pool = lock(&POOL);
        // Ranks are read in a cycle, which would defeat evicting the oldest.
        let evicted = (pool.len() >= *POOL_SIZE).then(|| pool.swap_remove_index(fastrand::usize(..*POOL_SIZE)));
        pool.insert(self.id, file.clone());
        drop((pool, evicted));
        Ok(file)
    }

    fn close(&self) {
        let closed = lock(&POOL).swap_remove(&self.id);
        drop(closed);
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.close();
    }
}

fn stamp(metadata: &Metadata) -> String {
    format!("{} {}.{:09}", metadata.len(), metadata.mtime(), metadata.mtime_nsec())
}

pub struct Reader {
    handle: Handle,
    name: String,
    size: u64,
    stamp: String,
    metadata: Metadata,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let metadata = fs::metadata(path).map_err(|error| Error::io("open", path, error))?;
        if !metadata.is_file() {
            bail!(Io, "{} is not a regular file", path.display());
        }
        Ok(Self {
            handle: Handle::new(path),
            name: path.display().to_string(),
            size: metadata.len(),
            stamp: stamp(&metadata),
            metadata,
        })
    }
}

impl Blob for Reader {
    fn name(&self) -> &str {
        &self.name
    }

    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> Result<()> {
        check_range(self, offset, buffer.len() as u64)?;
        let path = &self.handle.path;
        let file = self.handle.get(|| fs::File::open(path).map_err(|error| Error::io("open", path, error)))?;
        file.read_exact_at(buffer, offset).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => changed(&self.name),
            _ => Error::io("read", path, error),
        })
    }

    fn is_remote(&self) -> bool {
        false
    }
}

impl File for Reader {
    fn stamp(&self) -> &str {
        &self.stamp
    }

    fn identity(&self) -> String {
        format!("{} {}.{:09}", self.metadata.ino(), self.metadata.ctime(), self.metadata.ctime_nsec())
    }

    fn modified(&self) -> f64 {
        self.metadata.mtime() as f64 + self.metadata.mtime_nsec() as f64 / 1e9
    }

    fn check_unchanged(&self) -> Result<()> {
        // Either alone proves nothing: `chmod` changes the time, and some file systems number files anew.
        let is_another = |now: &Metadata| {
            let then = &self.metadata;
            now.ino() != then.ino() && (now.ctime(), now.ctime_nsec()) != (then.ctime(), then.ctime_nsec())
        };
        let same = fs::metadata(&self.handle.path).is_ok_and(|now| stamp(&now) == self.stamp && !is_another(&now));
        if same { Ok(()) } else { Err(changed(&self.name)) }
    }
}

/// A new file of known size, which threads fill in any order.
pub struct Writer {
    handle: Handle,
    sync: bool,
    /// Linux writes to a file from one thread at a time. Threads that took turns at each piece of a long write would
    /// finish together and meet again. With a turn for the whole write, one computes while the next writes.
    turn: Mutex<()>,
}

impl Writer {
    pub fn create(path: &Path, size: u64, sync: bool) -> Result<Self> {
        let handle = Handle::new(path);
        let file = handle.get(|| fs::File::create(path).map_err(|error| Error::io("create", path, error)))?;
        reserve(&file, size).map_err(|error| Error::io("make room for", path, error))?;
        Ok(Self { handle, sync, turn: Mutex::default() })
    }

    fn file(&self) -> Result<Arc<fs::File>> {
        let path = &self.handle.path;
        self.handle.get(|| OpenOptions::new().write(true).open(path).map_err(|error| Error::io("open", path, error)))
    }

    pub fn write_at(&self, bytes: &[u8], offset: u64) -> Result<()> {
        let file = self.file()?;
        let turn = (bytes.len() > 4 * LONGEST_WRITE).then(|| lock(&self.turn));
        for (piece, at) in bytes.chunks(LONGEST_WRITE).zip((offset..).step_by(LONGEST_WRITE)) {
            file.write_all_at(piece, at).map_err(|error| Error::io("write", &self.handle.path, error))?;
        }
        drop(turn);
        if self.sync {
            start_writeback(&file, offset, bytes.len() as u64);
        }
        Ok(())
    }

    /// Makes it durable, if that was asked for, and gives it its name.
    pub fn finish(&self, name: &Path) -> Result<()> {
        if self.sync {
            self.file()?.sync_all().map_err(|error| Error::io("flush", &self.handle.path, error))?;
        }
        self.handle.close();
        rename(&self.handle.path, name)
    }
}

pub fn check_space(folder: &Path, needed: u64) -> Result<()> {
    // Some network and FUSE file systems report no size at all.
    let known = rustix::fs::statvfs(folder).ok().filter(|disk| disk.f_blocks > 0);
    match known.map(|disk| disk.f_bavail.saturating_mul(disk.f_frsize)).filter(|free| *free < needed) {
        Some(free) => Err(err!(Io, "there is not enough space in {}", folder.display())
            .note(format!("{} is needed, and {} is free", text::size(needed), text::size(free)))
            .help("free some space, or write to another place")),
        None => Ok(()),
    }
}

/// Claims the space now, so that a full disk is known early.
fn reserve(file: &fs::File, size: u64) -> std::io::Result<()> {
    #[cfg(target_os = "linux")]
    if let Err(error @ (rustix::io::Errno::NOSPC | rustix::io::Errno::DQUOT)) =
        rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, size.max(1))
    {
        return Err(error.into());
    }
    file.set_len(size)
}

/// Lets the disk work while the copy goes on. Failures show in the final flush.
#[cfg(target_os = "linux")]
fn start_writeback(file: &fs::File, offset: u64, length: u64) {
    use std::os::fd::AsRawFd;
    const BLOCK: u64 = 8 << 20;
    // One block behind, because other threads may still be filling the latest.
    if let Some(block) =
        ((offset + length) / BLOCK).checked_sub(2).filter(|_| (offset + length) / BLOCK > offset / BLOCK)
    {
        let start = (offset / BLOCK).saturating_sub(1).min(block) * BLOCK;
        let length = (block + 1) * BLOCK - start;
        // SAFETY: the descriptor is open, and the call touches no memory.
        unsafe { libc::sync_file_range(file.as_raw_fd(), start as i64, length as i64, libc::SYNC_FILE_RANGE_WRITE) };
    }
}

#[cfg(not(target_os = "linux"))]
fn start_writeback(_: &fs::File, _: u64, _: u64) {}

pub fn rename(from: &Path, to: &Path) -> Result<()> {
    fs::rename(from, to).map_err(|error| Error::io("put in place", to, error))
}

pub fn create_folder(path: &Path) -> Result<()> {
    fs::create_dir_all(path).map_err(|error| Error::io("create", path, error))
}

/// Removes a file or a folder, if it is there.
pub fn remove(path: &Path) -> Result<()> {
    let Ok(metadata) = path.symlink_metadata() else { return Ok(()) };
    let removed = if metadata.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    removed.or_else(
        |error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(Error::io("remove", path, error)) },
    )
}

/// Makes a folder's entries durable, on file systems that can.
pub fn sync_folder(path: &Path) -> Result<()> {
    match fs::File::open(path).and_then(|folder| folder.sync_all()) {
        Err(error) if !matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => {
            Err(Error::io("flush", path, error))
        }
        _ => Ok(()),
    }
}

/// A path from a variable, where no shell has expanded its `~`.
pub fn with_home(path: &str) -> PathBuf {
    match path.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => path.into(),
    }
}

/// Where programs keep what they can make again.
pub fn cache_folder() -> PathBuf {
    match std::env::var("XDG_CACHE_HOME") {
        Ok(stated) if !stated.trim().is_empty() => with_home(stated.trim()),
        _ => std::env::home_dir().unwrap_or_default().join(".cache"),
    }
}

/// The folder that `path` is in.
pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Writes a small file so that readers see all of it or what was there before.
pub fn replace(path: &Path, bytes: &[u8], sync: bool) -> Result<()> {
    let temporary = parent(path).join(format!(".mapc-{:016x}", fastrand::u64(..) ^ u64::from(std::process::id())));
    let write = || {
        let mut file = fs::File::create(&temporary)?;
        file.write_all(bytes)?;
        if sync { file.sync_all() } else { Ok(()) }.and_then(|()| fs::rename(&temporary, path))
    };
    write().inspect_err(|_| drop(fs::remove_file(&temporary))).map_err(|error| Error::io("write", path, error))?;
    if sync { sync_folder(parent(path)) } else { Ok(()) }
}
