//! Random bytes from the operating system, fit for keys, tokens and ids that must not be guessed.
//! There is no fallback: if the system gives none, the caller fails.

use anyhow::{Result, anyhow};

pub(crate) fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(|error| anyhow!("could not get random bytes: {error}"))?;
    Ok(bytes)
}
