//! The `tidepost` program: configuration, commands, the HTTP API and metrics. The replication
//! protocol is not here, but in `tidepost-replicator`, which is also the crate with which to embed
//! a server.
//!
//! This is a library only so that the tests can build the same program. This file parses the
//! command line, runs the command, and turns its error into an exit status. If the command may
//! write in the server's directory, it first sets a private umask and, when run by root, switches
//! to the directory's owner.
//!
//! A folder may import only the folders above it in this list:
//!
//! - `schema`: the JSON shapes and headers that the API and its clients share.
//! - `base`: standard streams, exit statuses and the server's directory.
//! - `role_log`: clients for the external store in which a cluster elects its coordinator.
//! - `config`: reading and editing `tidepost.toml`.
//! - `findings`: the wording of the problems that a status shows, and of their remedies.
//! - `migration`: converts the data of an earlier release, with a progress bar.
//! - `cluster`: the files and settings of one member of a cluster.
//! - `http`: the HTTP API.
//! - `client`: how a command calls that API: over HTTP if the server is running, and otherwise by
//!   opening its data and calling the same routes in this process.
//! - `monitor`: the log, metrics, probes and status page.
//! - `cli`: the commands, including `serve`.

mod base;
mod cli;
mod client;
mod cluster;
mod config;
mod findings;
mod http;
mod migration;
mod monitor;
#[doc(hidden)]
pub mod role_log;
mod schema;

use std::process::ExitCode;

use clap::Parser;
use rustix::fs::Mode;

use crate::base::home::Home;
use crate::base::output::tell;
use crate::base::{failure, stderr, user};
use crate::cli::Cli;

#[doc(hidden)]
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let code = match run(cli) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<failure::PipeClosed>() => ExitCode::SUCCESS,
        Err(error) => {
            // A server's fatal error belongs in its log, in the log's format. Other commands have
            // no log.
            if tracing::enabled!(tracing::Level::ERROR) {
                tracing::error!("{error:#}");
            } else {
                tell!("error: {error:#}");
            }
            failure::exit_code(&error)
        }
    };
    stderr::flush();
    code
}

fn run(cli: Cli) -> anyhow::Result<()> {
    if cli.may_write_in_directory() {
        // The database creates its own files, with whatever mode this allows.
        rustix::process::umask(Mode::RWXG | Mode::RWXO);
        // Root must leave no file that the server's own user cannot open. The switch affects only
        // this thread and those that it starts, so it comes before the runtime.
        user::act_as_owner(&Home::new(cli.dir.clone(), None))?;
    }
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(cli::run(cli));
    // A task that is still inside the TLS library would abort the process as it exits. The wait has a
    // limit because a thread may be blocked on standard input.
    runtime.shutdown_timeout(std::time::Duration::from_secs(1));
    result
}
