//! The command line's own description, for shells and for `man`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use clap::CommandFactory;
use clap_complete::Shell;

use super::args::Cli;
use crate::base::output::{self, tell};

pub(super) fn completions(shell: Shell) -> Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "tidepost", &mut script);
    output::bytes(&script)
}

pub(super) fn manpages(folder: &Path) -> Result<()> {
    let shown = folder.display();
    fs::create_dir_all(folder)
        .and_then(|()| clap_mangen::generate_to(Cli::command(), folder))
        .with_context(|| format!("could not write the pages to {shown}; name a folder that you may write to"))?;
    tell!("wrote tidepost.1, and a page for each command, to {shown}");
    Ok(())
}
