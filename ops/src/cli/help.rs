//! `tidepost completions` and `tidepost manpages`. Both are generated from the clap definitions of
//! the commands, so they always agree with `--help`. Neither touches a server.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::{Args, CommandFactory};
use clap_complete::Shell;

use super::command_line::Cli;
use crate::base::output::{self, tell};

/// The arguments of `tidepost completions`.
#[derive(Debug, Args)]
pub(super) struct CompletionsArgs {
    shell: Shell,
}

/// The arguments of `tidepost manpages`.
#[derive(Debug, Args)]
pub(super) struct ManpagesArgs {
    /// Where to put the pages, such as /usr/local/share/man/man1
    folder: PathBuf,
}

pub(super) fn completions(args: CompletionsArgs) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut Cli::command(), "tidepost", &mut script);
    output::bytes(&script)
}

pub(super) fn manpages(args: ManpagesArgs) -> Result<()> {
    let folder = args.folder.display();
    let unwritable =
        || format!("could not write the pages to {folder}; name a folder that you may write to");
    fs::create_dir_all(&args.folder).with_context(unwritable)?;
    clap_mangen::generate_to(Cli::command(), &args.folder).with_context(unwritable)?;
    tell!("wrote tidepost.1, and a page for each command, to {folder}");
    Ok(())
}
