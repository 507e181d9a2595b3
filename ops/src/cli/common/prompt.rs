//! What commands read from the user on standard input: the answer to a question, and an invite,
//! which is the secret with which a server becomes a peer or a machine joins a cluster.

use std::io::{self, Read};

use anyhow::{Context, Result, ensure};

use crate::base::blocking::Blocking;
use crate::base::output::tell;
use crate::base::text;
use crate::client::Client;

/// The most that is read as an invite. Even one to replace a server, which lists keys, names and
/// grants, stays below this.
const MAX_INVITE_BYTES: u64 = 4 << 20;

/// Asks on the terminal, and fails unless the answer is yes. If the command has opened a stopped
/// server's data, that is closed first, since the user may take any time to answer and the server
/// could not start meanwhile.
pub(crate) async fn confirm(client: &mut Client, question: &str) -> Result<()> {
    client.release().await?;
    tell!("{question} [y/N]");
    let line = tokio::task::block_in_place(|| io::stdin().lines().next().transpose())?;
    let answer = line.unwrap_or_default().trim().to_lowercase();
    ensure!(answer == "y" || answer == "yes", "nothing was changed");
    Ok(())
}

/// The invite that a shell has split into `words`, or the one on standard input if they are `-`.
pub(crate) fn read_invite(words: &[String]) -> Result<String> {
    let invite = words.concat();
    if invite != "-" {
        return Ok(invite);
    }
    let input = text::decoded(Blocking(io::stdin()), None).take(MAX_INVITE_BYTES);
    io::read_to_string(input).context("could not read the invite from standard input")
}
