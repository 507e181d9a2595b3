//! Limits what all readers together may take of memory and processors, so that writers are not
//! starved.
//!
//! A handler takes a [`ReadPermit`], reads no more than it allows, and encodes its answer through
//! it. A large answer then counts against the budget until the connection has dropped its bytes. As
//! memory runs short pages get shorter, and in the end a large answer is refused with 503.

use std::sync::Arc;

use bytes::Bytes;
use tidepost_replicator::Enough;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};
use tokio::task::block_in_place;

use crate::http::response::problem::Problem;

/// The memory for all answers that their clients have yet to take, apart from small ones.
const UNSENT_BYTES: usize = 256 << 20;
/// An answer up to this size is not counted, because the limit on connections bounds such answers.
const SMALL_BYTES: usize = 128 << 10;
/// The longest page once half of [`UNSENT_BYTES`] is in use. Nearly all such pages are small.
const SHORT_PAGE: Enough = Enough { records: 256, bytes: 32 << 10 };
/// The most answers that are read and encoded at one time.
const READS: usize = 16;
/// The most answers that merge all streams by their logical (Lamport) timestamps. Each keeps a
/// cursor in every stream until it ends.
const MERGES: usize = 2;
/// The work of encoding a record's metadata, as an equivalent number of bytes.
const RECORD_COST: usize = 64;

/// The permits that all of a server's readers share.
pub(crate) struct ReadBudget {
    /// What is left of [`UNSENT_BYTES`], one permit for each byte.
    memory: Arc<Semaphore>,
    reads: Semaphore,
    /// One permit for every two processors, for encoding the answers that are not small.
    encoders: Semaphore,
    merges: Arc<Semaphore>,
}

/// The right to read and encode one answer. It must not be kept while waiting for a commit or a
/// client.
pub(crate) struct ReadPermit<'a> {
    budget: &'a ReadBudget,
    _permit: Option<SemaphorePermit<'a>>,
}

/// The bytes of a large answer, which give their memory back to the budget when they are dropped.
struct CountedAnswer {
    bytes: Vec<u8>,
    _memory: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for CountedAnswer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl ReadBudget {
    pub(crate) fn new() -> Self {
        let encoders = Semaphore::new(
            std::thread::available_parallelism().map_or(1, |all| all.get().div_ceil(2)),
        );
        let merges = Arc::new(Semaphore::new(MERGES));
        Self {
            memory: Arc::new(Semaphore::new(UNSENT_BYTES)),
            reads: Semaphore::new(READS),
            encoders,
            merges,
        }
    }

    /// Admits one read of the whole Lamport order, or refuses it at once.
    pub(crate) fn begin_merge(&self) -> Result<OwnedSemaphorePermit, Problem> {
        let detail = format!(
            "{MERGES} reads of the whole Lamport order are under way, which is the limit; ask again"
        );
        self.merges.clone().try_acquire_owned().map_err(|_| Problem::too_busy(&detail))
    }

    /// Waits until fewer than [`READS`] answers are being made.
    pub(crate) async fn begin_read(&self) -> ReadPermit<'_> {
        ReadPermit { budget: self, _permit: self.reads.acquire().await.ok() }
    }
}

impl ReadPermit<'_> {
    /// Shortens the page that is `wanted` if memory is running short.
    pub(crate) fn enough(&self, wanted: Enough) -> Enough {
        if self.budget.memory.available_permits() >= UNSENT_BYTES / 2 {
            return wanted;
        }
        Enough {
            records: wanted.records.min(SHORT_PAGE.records),
            bytes: wanted.bytes.min(SHORT_PAGE.bytes),
        }
    }

    /// Runs `encode` on records of the size `read`, and counts the result against the budget. Much
    /// work is done off the async threads. Fails with 503 if the memory is used up.
    pub(crate) async fn encode(
        self,
        read: Enough,
        encode: impl FnOnce() -> Result<Vec<u8>, Problem>,
    ) -> Result<Bytes, Problem> {
        let mut bytes = if read.bytes + read.records as usize * RECORD_COST > SMALL_BYTES {
            let _permit = self.budget.encoders.acquire().await;
            block_in_place(encode)?
        } else {
            encode()?
        };
        bytes.shrink_to_fit();
        if bytes.len() <= SMALL_BYTES {
            return Ok(bytes.into());
        }
        let memory =
            self.budget.memory.clone().try_acquire_many_owned(bytes.len().min(UNSENT_BYTES) as u32);
        let memory = memory.map_err(|_| {
            let detail = "the answers that clients have yet to take hold 256 MiB, which is the limit; ask again";
            Problem::too_busy(detail)
        })?;
        Ok(Bytes::from_owner(CountedAnswer { bytes, _memory: memory }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOTHING: Enough = Enough { records: 0, bytes: 0 };

    async fn answer_of(budget: &ReadBudget, bytes: usize) -> Result<Bytes, Problem> {
        budget.begin_read().await.encode(NOTHING, || Ok(vec![0; bytes])).await
    }

    #[tokio::test]
    async fn a_large_answer_counts_until_it_is_dropped_and_a_small_one_never() {
        let budget = ReadBudget::new();
        budget.memory.forget_permits(UNSENT_BYTES - 2 * SMALL_BYTES);
        let first = answer_of(&budget, SMALL_BYTES + 1).await.unwrap();
        assert!(answer_of(&budget, SMALL_BYTES + 1).await.unwrap_err().is_too_busy());
        assert!(answer_of(&budget, SMALL_BYTES).await.is_ok());
        drop(first);
        assert!(answer_of(&budget, SMALL_BYTES + 1).await.is_ok());
    }

    #[tokio::test]
    async fn pages_are_short_once_half_of_the_memory_is_in_use() {
        let budget = ReadBudget::new();
        let wanted = Enough { records: 1000, bytes: 1 << 20 };
        budget.memory.forget_permits(UNSENT_BYTES / 2);
        assert_eq!(budget.begin_read().await.enough(wanted).bytes, wanted.bytes);
        budget.memory.forget_permits(1);
        assert_eq!(budget.begin_read().await.enough(wanted).bytes, SHORT_PAGE.bytes);
    }
}
