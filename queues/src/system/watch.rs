//! Tells, with one system call, whether any name in some directories has been removed, renamed or
//! replaced.

use std::io;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

/// An inotify instance. The kernel queues each event before the call that caused it returns.
pub(super) struct Watch(OwnedFd);

impl Watch {
    #[cfg(target_os = "linux")]
    pub(super) fn start(directories: &[PathBuf]) -> io::Result<Self> {
        use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

        let events = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?;
        for directory in directories {
            inotify::add_watch(&events, directory, WatchFlags::DELETE | WatchFlags::MOVE)?;
        }
        Ok(Self(events))
    }

    #[cfg(not(target_os = "linux"))]
    pub(super) fn start(_: &[PathBuf]) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    /// Whether nothing has happened since the last call.
    pub(super) fn is_quiet(&self) -> bool {
        let mut events = [0; 1024];
        let mut is_quiet = true;
        loop {
            match rustix::io::read(&self.0, &mut events) {
                Ok(1..) => is_quiet = false,
                end => return is_quiet && end == Err(rustix::io::Errno::AGAIN),
            }
        }
    }
}
