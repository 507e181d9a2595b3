//! What all readers together may take of the memory and the processors, so that writers go on.

use std::sync::Arc;

use bytes::Bytes;
use tidepost_replicator::Enough;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};
use tokio::task::block_in_place;

use crate::http::response::problem::Problem;

/// The answers that clients have yet to take, apart from small ones, which the connections bound.
const HELD_BYTES: usize = 256 << 20;
const SMALL_BYTES: usize = 128 << 10;
/// Once half of that is held, pages are this short, and so nearly all small.
const SHORT_PAGE: Enough = Enough { records: 256, bytes: 32 << 10 };
/// The answers that are being read and encoded at one time.
const TURNS: usize = 16;
/// The answers that merge all streams by Lamport stamp. Each holds a place in every stream until it ends.
const MERGES: usize = 2;
/// What a record counts for besides its bytes, in the work of encoding it.
const RECORD_COST: usize = 64;

pub(crate) struct Answers {
    memory: Arc<Semaphore>,
    turns: Semaphore,
    /// Half the processors, for the answers that are not small.
    encoders: Semaphore,
    merges: Arc<Semaphore>,
}

/// The right to read and encode one answer. Nobody waits for a commit or a client while holding it.
pub(crate) struct Turn<'a> {
    answers: &'a Answers,
    _place: Option<SemaphorePermit<'a>>,
}

struct Held {
    bytes: Vec<u8>,
    _memory: OwnedSemaphorePermit,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Answers {
    pub(crate) fn new() -> Self {
        let encoders = Semaphore::new(std::thread::available_parallelism().map_or(1, |all| all.get().div_ceil(2)));
        let merges = Arc::new(Semaphore::new(MERGES));
        Self { memory: Arc::new(Semaphore::new(HELD_BYTES)), turns: Semaphore::new(TURNS), encoders, merges }
    }

    pub(crate) fn place_for_merge(&self) -> Result<OwnedSemaphorePermit, Problem> {
        let detail = format!("{MERGES} reads of the whole Lamport order are under way, which is the limit; ask again");
        self.merges.clone().try_acquire_owned().map_err(|_| Problem::too_busy(&detail))
    }

    pub(crate) async fn turn(&self) -> Turn<'_> {
        Turn { answers: self, _place: self.turns.acquire().await.ok() }
    }
}

impl Turn<'_> {
    /// How much of what is `wanted` to read.
    pub(crate) fn enough(&self, wanted: Enough) -> Enough {
        match self.answers.memory.available_permits() < HELD_BYTES / 2 {
            true => {
                Enough { records: wanted.records.min(SHORT_PAGE.records), bytes: wanted.bytes.min(SHORT_PAGE.bytes) }
            }
            false => wanted,
        }
    }

    /// Makes the answer to what was `read`. It counts as held until the connection has taken all of it.
    pub(crate) async fn encode(
        self,
        read: Enough,
        encode: impl FnOnce() -> Result<Vec<u8>, Problem>,
    ) -> Result<Bytes, Problem> {
        let mut bytes = if read.bytes + read.records as usize * RECORD_COST > SMALL_BYTES {
            let _place = self.answers.encoders.acquire().await;
            block_in_place(encode)?
        } else {
            encode()?
        };
        bytes.shrink_to_fit();
        if bytes.len() <= SMALL_BYTES {
            return Ok(bytes.into());
        }
        let memory = self.answers.memory.clone().try_acquire_many_owned(bytes.len().min(HELD_BYTES) as u32);
        let memory = memory.map_err(|_| {
            let detail = "the answers that clients have yet to take hold 256 MiB, which is the limit; ask again";
            Problem::too_busy(detail)
        })?;
        Ok(Bytes::from_owner(Held { bytes, _memory: memory }))
    }
}
