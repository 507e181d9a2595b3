//! `tidepost token`.

use clap::Subcommand;

use super::Discarding;
use crate::schema::TokenName;
use crate::schema::pattern::StreamPattern;

#[derive(Debug, Subcommand)]
pub(crate) enum TokenCommand {
    /// Add a token, and print its secret, which is shown only this once
    Add {
        name: TokenName,
        /// Streams that it may read. In a pattern, * matches anything; with no @HOST, it covers every host
        #[arg(long, value_name = "PATTERN[@HOST]")]
        read: Vec<StreamPattern>,
        /// Streams that it may create and append to
        #[arg(long, value_name = "PATTERN[@HOST]")]
        append: Vec<StreamPattern>,
        /// Streams that it may create, append to, close and delete
        #[arg(long, value_name = "PATTERN[@HOST]")]
        write: Vec<StreamPattern>,
    },
    /// List the tokens and their grants
    List,
    /// Remove a token, so that its secret no longer works
    Remove {
        name: TokenName,
        #[command(flatten)]
        discarding: Discarding,
    },
}
