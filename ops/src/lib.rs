//! The `tidepost` program: configuration, commands, the HTTP API and metrics.
//!
//! It is a library only so that the tests can build the same program. To embed a server, use
//! `tidepost-replicator`.

mod api;
mod blocking;
mod cli;
mod client;
mod cluster;
mod commands;
mod config;
mod failure;
mod findings;
mod home;
mod lines;
mod listener;
mod memory;
mod monitor;
mod output;
mod pattern;
mod progress;
mod random;
#[doc(hidden)]
pub mod role_log;
mod server;
mod spool;
mod stderr;
mod text;
mod tls;
mod token;
mod user;

use std::process::ExitCode;

use clap::Parser;
use rustix::fs::Mode;

use crate::cli::{Cli, Command, RoleCommand};
use crate::home::Home;
use crate::output::tell;

#[doc(hidden)]
pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let code = match run(cli) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<failure::PipeClosed>() => ExitCode::SUCCESS,
        Err(error) => {
            // A server's last words belong in its log, in its format.
            match tracing::enabled!(tracing::Level::ERROR) {
                true => tracing::error!("{error:#}"),
                false => tell!("error: {error:#}"),
            }
            failure::exit_code(&error)
        }
    };
    stderr::flush();
    code
}

fn run(cli: Cli) -> anyhow::Result<()> {
    if may_write_in_directory(&cli) {
        // The database creates its own files, with whatever mode this allows.
        rustix::process::umask(Mode::RWXG | Mode::RWXO);
        user::act_as_owner(&Home::new(cli.dir.clone(), None))?;
    }
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(commands::run(cli));
    // A thread may still be blocked on standard input.
    runtime.shutdown_background();
    result
}

/// The other commands stay as they were started, which matters most for the program that `role run` starts.
fn may_write_in_directory(cli: &Cli) -> bool {
    match &cli.command {
        Command::Demo { .. } | Command::Id | Command::Completions { .. } | Command::Manpages { .. } => false,
        Command::Role(RoleCommand::Run(_) | RoleCommand::Guard) => false,
        Command::Restore(restore) if restore.check => false,
        _ => cli.url.is_none(),
    }
}
