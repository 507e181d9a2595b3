//! Real servers on loopback, driven as a user drives them: by commands and over HTTP. A [`Server`]
//! owns a temporary directory and the process that serves it.
//!
//! - `server` makes, starts and stops a server, and `command` captures a command's output.
//! - `api` asks a server over HTTP, and `mesh` has the helpers for tests of several servers.
//! - `files` reads and copies a server's files, and `usage` reads its use of resources.
//! - `gate` holds a server while it starts, and `wait` polls for a condition.
//! - `etcd` runs a real etcd, and `authority` makes certificates.
//!
//! Every listener takes a free port, every wait is for a condition, and every process is killed
//! when its owner is dropped, so tests can run side by side.

mod api;
mod authority;
mod command;
mod etcd;
mod files;
#[cfg(target_os = "linux")]
mod gate;
mod mesh;
mod server;
mod usage;
mod wait;

pub use self::api::Api;
pub use self::authority::Authority;
pub use self::command::{Ran, Running};
pub use self::etcd::Etcd;
#[cfg(target_os = "linux")]
pub use self::gate::Gate;
pub use self::server::Server;
pub use self::usage::Usage;
pub use self::wait::{wait_for, wait_for_ok, wait_until};

/// The address at which a listener gets a free port on loopback.
pub const ANY_PORT: &str = "127.0.0.1:0";
/// The flags with which `cluster join` gives each of a member's listeners a free port.
pub const ANY_MEMBER_PORTS: [&str; 8] =
    ["--cluster-listen", ANY_PORT, "--listen", ANY_PORT, "--api", ANY_PORT, "--metrics", ANY_PORT];

/// Seeded bytes that do not compress.
pub fn random_bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}
