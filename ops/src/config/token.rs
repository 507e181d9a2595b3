//! Tokens for applications: what is kept of each, and which streams it may use.

use anyhow::Result;
use data_encoding::HEXLOWER;

use crate::base::random::random_bytes;
use crate::schema::TokenGrants;

/// Begins each secret, so that one can be recognised, and cannot be mistaken for its hash.
const SECRET_PREFIX: &str = "tpt_";

/// All that the server keeps of a token.
#[derive(Debug, Clone)]
pub(crate) struct Token {
    pub(crate) hash: blake3::Hash,
    pub(crate) grants: TokenGrants,
}

/// A secret has 256 random bits, so a slow hash would add nothing. These hashes compare in constant time.
pub(crate) fn hash(secret: &str) -> blake3::Hash {
    blake3::hash(secret.as_bytes())
}

pub(crate) fn new_secret() -> Result<String> {
    Ok(format!("{SECRET_PREFIX}{}", HEXLOWER.encode(&random_bytes::<32>()?)))
}
