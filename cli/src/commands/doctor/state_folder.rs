//! The state folder, its file system and its store.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use ebbtide_manager::{StoreError, StoredState};
use ebbtide_proto::StateDir;
use nix::sys::statfs::{self, Statfs};

use super::{Check, Finding};
use crate::time;

const LEAST_FREE_MIB: u64 = 1024;

pub fn examine(path: &Path) -> Vec<Finding> {
    let check = Check("State folder");
    let shown = path.display();
    let existing = path.ancestors().find(|folder| folder.exists()).unwrap_or(path);
    let examined = tempfile::tempfile_in(existing)
        .and_then(|_| Ok((existing.metadata()?, statfs::statfs(existing)?)));
    let (metadata, file_system) = match examined {
        Ok(examined) => examined,
        Err(error) => {
            let found = format!("cannot write in {}: {error}", existing.display());
            return vec![check.fault(found, "name a folder of your own with --dir or EBBTIDE_DIR")];
        }
    };
    let access = if existing != path {
        check.ok(format!("{shown} will be made by `ebbtide up`"))
    } else if metadata.mode() & 0o077 != 0 {
        check.warning(
            format!("other users can enter {shown}"),
            "it will hold tokens, so `ebbtide up` makes it private",
        )
    } else {
        check.ok(format!("{shown} is private"))
    };
    let mut findings = vec![access, storage(&file_system)];
    if ebbtide_manager::has_locks(existing).is_ok_and(|has_locks| !has_locks) {
        findings.push(Check("Locks").warning(
            "the file system has none, so a manager that follows a crashed one waits 15 s",
            "never open state.db with another program while a manager runs",
        ));
    }
    findings
}

/// `None` if there is no store yet.
pub async fn examine_store(dir: &StateDir) -> Option<Finding> {
    let check = Check("Store");
    let checked =
        async { StoredState::open(dir).await.transpose().map(async |it| it?.check().await) };
    Some(match checked.await?.await {
        Ok(Some(backup)) => {
            check.ok(format!("it is sound, and was backed up {}", time::from_now(backup.made_at)))
        }
        Ok(None) => check.warning("it is sound, but has no backup", "the next manager makes one"),
        Err(StoreError::Unusable { path, fault, remedy }) => {
            check.fault(format!("{} {fault}", path.display()), remedy)
        }
        Err(error @ (StoreError::Changed | StoreError::File(_))) => check.warning(
            format!("it was not checked: {error}"),
            "run `doctor` again, with room for a copy in TMPDIR",
        ),
        Err(error) => check.fault(error, "no manager of this release can start on it"),
    })
}

fn storage(file_system: &Statfs) -> Finding {
    let check = Check("File system");
    let block_bytes = u64::try_from(file_system.block_size()).unwrap_or(0);
    let free_mib = file_system.blocks_available().saturating_mul(block_bytes) >> 20;
    let local = [
        statfs::EXT4_SUPER_MAGIC,
        statfs::XFS_SUPER_MAGIC,
        statfs::BTRFS_SUPER_MAGIC,
        statfs::OVERLAYFS_SUPER_MAGIC,
    ];
    let shared = "name a folder that all nodes share with --dir or EBBTIDE_DIR";
    match file_system.filesystem_type() {
        _ if free_mib < LEAST_FREE_MIB => check.fault(
            format!("only {free_mib} MiB are free"),
            "make room: the store, logs and checkpoints go there",
        ),
        statfs::TMPFS_MAGIC => {
            check.warning("it is in memory, so a reboot loses every job", shared)
        }
        kind if local.contains(&kind) => {
            check.warning("it is a local disk, which other nodes may not see", shared)
        }
        _ => check.ok(format!("{} GiB are free", free_mib >> 10)),
    }
}
