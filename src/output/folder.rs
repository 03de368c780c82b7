//! What it takes to put a new local folder in the place of one that is there.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::Access;

use crate::error::{Error, Result};
use crate::io::local::{parent, rename};

/// Whether a new folder can take this one's place, with the same owner and access.
///
/// A mount point cannot be renamed, and whoever works in a folder would be left in the old one.
pub fn can_be_swapped(folder: &Path) -> bool {
    let (Ok(own), Ok(outer)) = (folder.metadata(), parent(folder).metadata()) else { return false };
    let (user, group) = (rustix::process::geteuid(), rustix::process::getegid());
    let groups = rustix::process::getgroups().unwrap_or_default();
    let can_own = own.uid() == user.as_raw() && groups.iter().chain([&group]).any(|id| id.as_raw() == own.gid());
    own.dev() == outer.dev()
        && can_own
        && !has_access_list(folder)
        && !folder.join("lost+found").exists()
        && [folder, parent(folder)].iter().all(|path| rustix::fs::access(*path, Access::WRITE_OK).is_ok())
        && !std::env::current_dir().is_ok_and(|here| here.starts_with(folder))
}

fn has_access_list(folder: &Path) -> bool {
    let mut names = [0u8; 4096];
    let length = rustix::fs::listxattr(folder, &mut names[..]).unwrap_or(0);
    names[..length].windows(3).any(|letters| letters == b"acl")
}

/// Gives `folder` the group and mode of `like`.
pub fn copy_access(like: &Path, folder: &Path) -> Result<()> {
    let copy = || {
        let (wanted, found) = (like.metadata()?, folder.metadata()?);
        if wanted.gid() != found.gid() {
            std::os::unix::fs::chown(folder, None, Some(wanted.gid()))?;
        }
        if wanted.mode() == found.mode() { Ok(()) } else { fs::set_permissions(folder, wanted.permissions()) }
    };
    copy().map_err(|error| Error::io("set the permissions of", folder, error))
}

/// Swaps two folders in one step, where the system can.
pub fn exchange(a: &Path, b: &Path) -> bool {
    #[cfg(any(target_os = "linux", target_os = "macos"))]
    return rustix::fs::renameat_with(rustix::fs::CWD, a, rustix::fs::CWD, b, rustix::fs::RenameFlags::EXCHANGE)
        .is_ok();
    #[cfg(not(any(target_os = "linux", target_os = "macos")))]
    false
}

/// Moves all that is in `from` into `to`. Where a name is taken, it gets the ending `.kept`.
pub fn merge(from: &Path, to: &Path) -> Result<()> {
    let entries = fs::read_dir(from).and_then(Iterator::collect::<std::io::Result<Vec<_>>>);
    for entry in entries.map_err(|error| Error::io("open", from, error))? {
        let mut target = to.join(entry.file_name());
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) && target.is_dir() {
            merge(&entry.path(), &target)?;
            continue;
        }
        while target.symlink_metadata().is_ok() {
            target.as_mut_os_string().push(".kept");
        }
        rename(&entry.path(), &target)?;
    }
    Ok(())
}
