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

use std::process::ExitCode;

use clap::Parser;

use crate::output::tell;

#[doc(hidden)]
pub fn main() -> ExitCode {
    let cli = cli::Cli::parse();
    let result = tokio::runtime::Runtime::new().map_err(anyhow::Error::from).and_then(|runtime| {
        let result = runtime.block_on(commands::run(cli));
        // A thread may still be blocked on standard input.
        runtime.shutdown_background();
        result
    });
    let code = match result {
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
