//! Keeps a slow reader of a large answer, such as a backup, from holding up the server.
//!
//! A running server may drop a client that takes nothing for 30 s, and a stopped server's data,
//! which the command has opened itself, stays locked until the answer has been read. So once the
//! reader falls behind, the rest of the answer is fetched into a temporary file. The reader gets
//! the same bytes in the same order either way.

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

use super::call::Download;
use crate::base::home::Home;
use crate::base::user::as_invoker;

/// A reader has fallen behind if it takes fewer bytes than this in [`PACE_TIME`]. That is more than
/// a socket's buffers hold, so the server sees progress from any reader that keeps the pace.
const PACE_BYTES: usize = 8 << 20;
/// The time in which a reader must take [`PACE_BYTES`]. It is well below the server's 30 s.
const PACE_TIME: Duration = Duration::from_secs(10);
/// How long a piece waits for the reader before the pace is checked.
const CHECK_AFTER: Duration = Duration::from_millis(50);
/// The most that is read back from the file at a time.
const PIECE_BYTES: u64 = 1 << 20;

/// The channel on which pieces of the answer go to its reader.
type Reader = mpsc::Sender<Result<Bytes>>;

/// Gives the same bytes as `answer`. `locked` is the directory of the stopped server that the
/// answer keeps open, if there is one.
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

/// Passes the answer straight to the reader, until that falls behind or another process waits for
/// `locked`.
async fn pass_on(mut answer: Download, locked: Option<Home>, reader: &Reader) -> Result<()> {
    let mut due = Instant::now() + PACE_TIME;
    let mut taken = 0;
    while let Some(piece) = answer.next().await {
        let piece = piece?;
        let permit = loop {
            if let Ok(permit) = timeout(CHECK_AFTER, reader.reserve()).await {
                break permit?;
            }
            let is_in_the_way =
                Instant::now() >= due || locked.as_ref().is_some_and(Home::has_waiter);
            // With no room for a file, the answer goes on at the reader's pace.
            if is_in_the_way && let Ok(ring) = block_in_place(Ring::new) {
                return pass_through(ring, piece, answer, reader).await;
            }
        };
        taken += piece.len();
        permit.send(Ok(piece));
        if taken >= PACE_BYTES {
            due = Instant::now() + PACE_TIME;
            taken = 0;
        }
    }
    Ok(())
}

/// Passes on `unstored` and the rest of the answer by way of the file, which fills as fast as it
/// has room.
async fn pass_through(
    mut ring: Ring,
    mut unstored: Bytes,
    answer: Download,
    reader: &Reader,
) -> Result<()> {
    const ADVICE: &str = "the output's reader is slow, and TMPDIR cannot hold the rest; set it to \
                          a directory with room";
    // The answer is dropped as soon as it ends, which lets go of a stopped server.
    let mut answer = Some(answer);
    // Once the file has been full the server has had to wait, which may be why it broke off.
    let mut was_full = false;
    loop {
        block_in_place(|| ring.push(&mut unstored)).context(ADVICE)?;
        was_full |= !unstored.is_empty();
        let may_fetch = answer.is_some() && unstored.is_empty();
        tokio::select! {
            piece = async { answer.as_mut()?.next().await }, if may_fetch => match piece {
                Some(piece) if was_full => unstored = piece.context(ADVICE)?,
                Some(piece) => unstored = piece?,
                None => answer = None,
            },
            permit = reader.reserve(), if !ring.is_empty() => {
                permit?.send(block_in_place(|| ring.pop()).context(ADVICE));
            }
            else => return Ok(()),
        }
    }
}

/// A ring buffer of bytes in a file that has no name, and that only this process can read.
struct Ring {
    file: File,
    /// The most bytes that the file holds at a time.
    capacity: u64,
    /// The count of all bytes ever pushed. It is at most `capacity` ahead of `popped`.
    pushed: u64,
    /// The count of all bytes ever popped. It is never ahead of `pushed`.
    popped: u64,
}

impl Ring {
    /// Makes a ring under TMPDIR of half the free space there, since a server may share the disk.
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

    /// Stores as many of `bytes` as there is room for, and leaves the rest in `bytes`.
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
            assert!(self.pushed - self.popped <= self.capacity, "no unread byte is overwritten");
        }
    }

    /// Takes out the oldest bytes, up to [`PIECE_BYTES`] of them.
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
        let passing =
            tokio::spawn(async move { pass_through(ring, Bytes::new(), answer, &reader).await });
        let mut whole = Vec::new();
        while let Some(piece) = received.recv().await {
            whole.extend(piece.unwrap());
        }
        passing.await.unwrap().unwrap();
        assert_eq!(whole, pieces.concat());
    }
}
