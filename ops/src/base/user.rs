//! Decides which user the process acts as, when root runs it on another user's server.
//!
//! Root then acts as the owner of the server's directory, so that it leaves no file there which the
//! server cannot open, and follows no link there that the owner could not. It returns to its own
//! identity only within [`as_invoker`]. For any other user this module does nothing.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;

use anyhow::{Context, Result};
use rustix::process::{Gid, Uid, getegid, geteuid};

use super::home::Home;

/// The effective user and group of a thread.
#[derive(Clone, Copy)]
struct User {
    uid: Uid,
    gid: Gid,
}

/// The two users that the process switches between.
struct Switch {
    /// The user who started the command, which is root.
    invoker: User,
    /// The user whose server it is.
    owner: User,
}

/// Is set once root has become the owner, and stays empty if it never does.
static SWITCH: OnceLock<Switch> = OnceLock::new();

/// If root runs this on another user's server, acts as that user from now on. It changes only the
/// calling thread and the threads that it starts, so it must be called before there is any other.
pub(crate) fn act_as_owner(home: &Home) -> Result<()> {
    let invoker = User { uid: geteuid(), gid: getegid() };
    let Some(owner) = owner_of(home).filter(|_| invoker.uid.is_root()) else { return Ok(()) };
    leave_groups().and_then(|()| act_as(owner)).with_context(|| {
        let dir = home.dir.display();
        let uid = owner.uid.as_raw();
        format!("{dir} belongs to user {uid}, and root could not act as that user; run the command as that user")
    })?;
    SWITCH.get_or_init(|| Switch { invoker, owner });
    Ok(())
}

/// Runs `work` as the user who started the command, to open a file that the command was given, such
/// as a backup. `work` must start no thread and must not call this again.
pub(crate) fn as_invoker<T>(work: impl FnOnce() -> T) -> T {
    let Some(Switch { invoker, owner }) = SWITCH.get() else { return work() };
    act_as(*invoker).expect("the saved user id is root's");
    let result = work();
    act_as(*owner).expect("root has acted as this user before");
    result
}

/// The user whose server it is, unless that is root. The server's own files say more than its
/// directory, which may be a volume that somebody else made.
fn owner_of(home: &Home) -> Option<User> {
    let mut candidates: Vec<_> =
        [home.data(), home.key_file()].iter().flat_map(fs::symlink_metadata).collect();
    if !home.key_file().is_file() || home.key_file().is_symlink() {
        candidates.extend(fs::metadata(&home.dir));
    }
    let owned = candidates.into_iter().find(|file| file.uid() != Uid::ROOT.as_raw())?;
    Some(User { uid: Uid::from_raw(owned.uid()), gid: Gid::from_raw(owned.gid()) })
}

/// Drops the calling thread's supplementary groups.
#[cfg(target_os = "linux")]
fn leave_groups() -> std::io::Result<()> {
    Ok(rustix::thread::set_thread_groups(&[])?)
}

/// Sets only the effective ids, so that the thread can become root again.
#[cfg(target_os = "linux")]
fn act_as(user: User) -> std::io::Result<()> {
    use rustix::thread::{set_thread_res_gid, set_thread_res_uid};

    // Only root may choose any group.
    set_thread_res_uid(None::<Uid>, Uid::ROOT, None::<Uid>)?;
    set_thread_res_gid(None::<Gid>, user.gid, None::<Gid>)?;
    Ok(set_thread_res_uid(None::<Uid>, user.uid, None::<Uid>)?)
}

/// Other systems have no user for each thread, so there root is refused.
#[cfg(not(target_os = "linux"))]
fn leave_groups() -> std::io::Result<()> {
    Err(std::io::ErrorKind::Unsupported.into())
}

#[cfg(not(target_os = "linux"))]
fn act_as(_: User) -> std::io::Result<()> {
    Err(std::io::ErrorKind::Unsupported.into())
}
