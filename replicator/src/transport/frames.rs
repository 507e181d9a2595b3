//! Reads and writes length-prefixed frames on a TLS connection.
//!
//! Before a key is trusted, frames pass one at a time and with a size limit: `read_frame` and
//! `write_frame`. Afterwards the connection's task runs `write_frames` beside a read loop of its
//! own, under `run_both`. Nothing here looks into a frame.

use std::io;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tidepost_wire::{decode, encode};
use tokio::io::{AsyncReadExt, AsyncWriteExt, WriteHalf};
use tokio::sync::{mpsc, oneshot};

use super::Stream;

/// The time that a closed connection's last frames get to leave.
const LINGER: Duration = Duration::from_secs(1);

/// Writes one frame, and flushes it.
pub(crate) async fn write_frame(stream: &mut Stream, frame: &impl Serialize) -> io::Result<()> {
    let bytes = encode(frame);
    stream.write_all(&[&(bytes.len() as u32).to_be_bytes()[..], &bytes].concat()).await?;
    stream.flush().await
}

/// Reads one frame of at most `most_bytes`. It reads nothing past the frame, and allocates only for
/// the bytes that have come.
pub(crate) async fn read_frame<F: DeserializeOwned>(
    stream: &mut Stream,
    most_bytes: usize,
) -> io::Result<F> {
    let read = async {
        let length = stream.read_u32().await? as usize;
        if length > most_bytes {
            return Err(io::Error::other(format!(
                "a frame is longer than the limit of {most_bytes} bytes"
            )));
        }
        let mut bytes = Vec::new();
        if stream.take(length as u64).read_to_end(&mut bytes).await? < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        decode(&bytes).map_err(io::Error::other)
    };
    read.await.map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => io::Error::other("the connection was closed"),
        _ => error,
    })
}

/// Writes frames until their sender is dropped, and then shuts the connection down. Frames that
/// wait are written together, until they pass `gather_bytes`. `append` encodes one.
pub(crate) async fn write_frames<F>(
    mut writer: WriteHalf<Stream>,
    mut frames: mpsc::UnboundedReceiver<F>,
    gather_bytes: usize,
    append: impl Fn(&F, &mut Vec<u8>),
) -> io::Result<()> {
    let mut buffer = Vec::new();
    while let Some(first) = frames.recv().await {
        buffer.clear();
        let mut next = Some(first);
        while let Some(frame) = next {
            append(&frame, &mut buffer);
            next = if buffer.len() < gather_bytes { frames.try_recv().ok() } else { None };
        }
        writer.write_all(&buffer).await?;
        // TLS keeps back what the socket did not take at once.
        writer.flush().await?;
    }
    writer.shutdown().await
}

/// Runs both directions of a connection to their ends, but for at most [`LINGER`] once `closed` has
/// completed. A failed write needs no report: the reads fail too, or the link goes silent.
pub(crate) async fn run_both(
    reading: impl Future,
    writing: impl Future,
    closed: oneshot::Receiver<()>,
) {
    tokio::select! {
        () = async { tokio::join!(async { reading.await; }, async { writing.await; }); } => {}
        () = async { let _ = closed.await; tokio::time::sleep(LINGER).await } => {}
    }
}
