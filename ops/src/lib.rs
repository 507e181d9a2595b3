//! The `tidepost` program: configuration, commands, the HTTP API and metrics.
//!
//! It is a library only so that the tests can build the same program. To embed a server, use
//! `tidepost-replicator`. This file parses the command line, sets the process's user and umask
//! before any thread starts, runs the command, and turns its error into an exit status.
//!
//! Each folder imports only from those before it in this order: `schema`, `base`, `role_log`,
//! `config`, `findings`, `cluster`, `http`, `client`, `monitor`, `cli`.

mod base;
mod cli;
mod client;
mod cluster;
mod config;
mod findings;
mod http;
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
        user::act_as_owner(&Home::new(cli.dir.clone(), None))?;
    }
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(cli::run(cli));
    // A thread may still be blocked on standard input.
    runtime.shutdown_background();
    result
}
