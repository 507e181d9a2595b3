//! Keeps a slow reader of a large answer from holding up the server.
//!
//! A running server may drop a client that takes nothing for 30 s, and a stopped one stays locked until the answer has
//! been read. So once the reader falls behind, the rest of the answer is fetched into a temporary file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::{Buf, Bytes};
use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;
use tokio::task::block_in_place;
use tokio::time::{Instant, timeout};

use super::Download;
use crate::base::home::Home;
use crate::base::user::as_invoker;

/// A reader has fallen behind if it takes less than this much in this time. That is more than a socket's buffers
/// hold, so the server sees a reader that keeps the pace make progress.
const PACE_BYTES: usize = 8 << 20;
const PACE_TIME: Duration = Duration::from_secs(10);
/// How long a piece waits for the reader before the pace is checked.
const CHECK_AFTER: Duration = Duration::from_millis(50);
/// The most that is read back from the file at a time.
const PIECE_BYTES: u64 = 1 << 20;

type Reader = mpsc::Sender<Result<Bytes>>;

/// Gives the same bytes as `answer`. `locked` is the stopped server that the answer keeps open, if there is one.
pub(super) fn spooled(answer: Download, locked: Option<Home>) -> Download {
    let (reader, mut pieces) = mpsc::channel(1);
    tokio::spawn(async move {
        let passed = tokio::select! {
            passed = pass_on(answer, locked, &reader) => passed,
            () = reader.closed() => Ok(()),
        };
        if let Err(error) = passed {
            // A reader that has gone needs no error.
            let _ = reader.send(Err(error)).await;
        }
    });
    stream::poll_fn(move |context| pieces.poll_recv(context)).boxed()
}

async fn pass_on(mut answer: Download, locked: Option<Home>, reader: &Reader) -> Result<()> {
    let (mut due, mut taken) = (Instant::now() + PACE_TIME, 0);
    while let Some(piece) = answer.next().await {
        let piece = piece?;
        let place = loop {
            if let Ok(place) = timeout(CHECK_AFTER, reader.reserve()).await {
                break place?;
            }
            let is_in_the_way = Instant::now() >= due || locked.as_ref().is_some_and(Home::is_wanted);
            // With no room for a file, the answer goes on at the reader's pace.
            if is_in_the_way && let Ok(ring) = block_in_place(Ring::new) {
                return pass_through(ring, piece, answer, reader).await;
            }
        };
        taken += piece.len();
        place.send(Ok(piece));
        if taken >= PACE_BYTES {
            (due, taken) = (Instant::now() + PACE_TIME, 0);
        }
    }
    Ok(())
}

/// Passes on `unstored` and the rest of the answer by way of the file, which fills as fast as it has room.
async fn pass_through(mut ring: Ring, mut unstored: Bytes, answer: Download, reader: &Reader) -> Result<()> {
    const ADVICE: &str =
        "the output's reader is slow, and TMPDIR cannot hold the rest; set it to a directory with room";
    // It is dropped at its end, which lets go of a stopped server.
    let mut answer = Some(answer);
    let mut was_full = false;
    loop {
        block_in_place(|| ring.push(&mut unstored)).context(ADVICE)?;
        was_full |= !unstored.is_empty();
        tokio::select! {
            piece = async { answer.as_mut()?.next().await }, if answer.is_some() && unstored.is_empty() => match piece {
                Some(piece) if was_full => unstored = piece.context(ADVICE)?,
                Some(piece) => unstored = piece?,
                None => answer = None,
            },
            place = reader.reserve(), if !ring.is_empty() => place?.send(block_in_place(|| ring.pop()).context(ADVICE)),
            else => return Ok(()),
        }
    }
}

/// A queue of bytes in a file that has no name, and that only this process can read.
struct Ring {
    file: File,
    capacity: u64,
    /// All the bytes that have ever been pushed and popped. They differ by at most `capacity`.
    pushed: u64,
    popped: u64,
}

impl Ring {
    /// It takes at most half of the free space, since a server may share the disk.
    fn new() -> io::Result<Self> {
        let file = as_invoker(tempfile::tempfile)?;
        let disk = rustix::fs::fstatvfs(&file)?;
        let capacity = disk.f_bavail.saturating_mul(disk.f_frsize) / 2;
        if capacity < PIECE_BYTES {
            return Err(io::ErrorKind::StorageFull.into());
        }
        Ok(Self { file, capacity, pushed: 0, popped: 0 })
    }

    fn is_empty(&self) -> bool {
        self.pushed == self.popped
    }

    /// Takes as many of `bytes` as there is room for.
    fn push(&mut self, bytes: &mut Bytes) -> io::Result<()> {
        loop {
            let at = self.pushed % self.capacity;
            let room = self.capacity - (self.pushed - self.popped);
            let length = room.min(self.capacity - at).min(bytes.len() as u64);
            if length == 0 {
                return Ok(());
            }
            self.file.write_all_at(&bytes[..length as usize], at)?;
            bytes.advance(length as usize);
            self.pushed += length;
        }
    }

    fn pop(&mut self) -> io::Result<Bytes> {
        let at = self.popped % self.capacity;
        let length = (self.pushed - self.popped).min(self.capacity - at).min(PIECE_BYTES);
        let mut piece = vec![0; length as usize];
        self.file.read_exact_at(&mut piece, at)?;
        self.popped += length;
        Ok(piece.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(flavor = "multi_thread")]
    async fn an_answer_that_is_larger_than_the_file_arrives_whole_and_in_order() {
        let pieces: Vec<Bytes> = (0..200_u8).map(|n| (0..n).collect()).collect();
        let ring = Ring { capacity: 97, ..Ring::new().unwrap() };
        let answer = stream::iter(pieces.clone()).map(Ok).boxed();
        let (reader, mut received) = mpsc::channel(1);
        let passing = tokio::spawn(async move { pass_through(ring, Bytes::new(), answer, &reader).await });
        let mut whole = Vec::new();
        while let Some(piece) = received.recv().await {
            whole.extend(piece.unwrap());
        }
        passing.await.unwrap().unwrap();
        assert_eq!(whole, pieces.concat());
    }
}
