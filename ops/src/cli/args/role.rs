//! `tidepost role`.

use std::ffi::OsString;
use std::time::Duration;

use clap::{Args, Subcommand};
use tidepost_wire::{MemberName, RoleName};

use crate::http::streams::roles::parse_lease;

#[derive(Debug, Subcommand)]
pub(crate) enum RoleCommand {
    /// Show who holds a role, and who stands by
    Show { role: RoleName },
    /// Stand by for a role, and run a command while holding it, with the epoch in TIDEPOST_EPOCH
    Run(RoleRun),
    /// What `role run` starts beside its command, to end that in time whatever becomes of `role run`
    #[command(hide = true)]
    Guard,
}

#[derive(Debug, Args)]
pub(crate) struct RoleRun {
    /// A plain name. The role is made on first use
    pub(crate) role: RoleName,
    /// This worker's name among those that want the role
    #[arg(long, value_name = "NAME")]
    pub(crate) member: MemberName,
    /// How long the others wait for a holder that has gone silent, from 1s
    #[arg(long, value_name = "DURATION", default_value = "10s", value_parser = parse_lease)]
    pub(crate) lease: Duration,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    pub(crate) command: Vec<OsString>,
}
