//! Turns a host's stored receipts into the signed outcomes that it sends to an *origin*, the server
//! that accepted the writes.
//!
//! A recent receipt has its signature. An old one is *folded*, and has none, so its outcomes are
//! signed again. That is needed chiefly by an origin that was restored from a backup.

use tidepost_queues::BatchReceipt;
use tidepost_wire::{CommitProof, SealedOutcomes, ServerName, Statement, encode};

use crate::server::core::base::Env;

/// The signed outcomes of `origin`'s batches, as far as the first receipt that has no outcomes. One
/// new signature covers all that were folded.
pub(crate) fn signed_outcomes(
    env: &Env,
    origin: &ServerName,
    receipts: impl IntoIterator<Item = BatchReceipt>,
) -> Vec<SealedOutcomes> {
    let mut batches = Vec::new();
    let mut statements = Vec::new();
    for receipt in receipts {
        match receipt {
            BatchReceipt::Settled(sealed) => batches.push((sealed.encoded, Some(sealed.proof))),
            BatchReceipt::Folded(outcomes) => {
                let encoded = encode(&outcomes);
                statements.push(Statement::outcomes(origin, &encoded));
                batches.push((encoded, None));
            }
            BatchReceipt::Waiting { .. } | BatchReceipt::Abandoned(_) => break,
        }
    }
    let mut new_proofs = CommitProof::seal(env.name(), &env.key, &statements).into_iter();
    let seal = |(encoded, proof): (_, Option<CommitProof>)| SealedOutcomes {
        encoded,
        proof: proof.or_else(|| new_proofs.next()).expect("there is a proof for each statement"),
    };
    batches.into_iter().map(seal).collect()
}
