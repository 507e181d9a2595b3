//! Frames on a connection: one at a time before a key is trusted, and afterwards a flow of them.

use std::io;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tidepost_wire::{decode, encode};
use tokio::io::{AsyncReadExt, AsyncWriteExt, WriteHalf};
use tokio::sync::{mpsc, oneshot};

use super::Stream;

/// The time for a closed connection's last frames to leave.
const LINGER: Duration = Duration::from_secs(1);

pub(crate) async fn say(stream: &mut Stream, frame: &impl Serialize) -> io::Result<()> {
    let bytes = encode(frame);
    stream.write_all(&[&(bytes.len() as u32).to_be_bytes()[..], &bytes].concat()).await?;
    stream.flush().await
}

/// Reads nothing past the frame, and holds only as much of it as has come.
pub(crate) async fn hear<F: DeserializeOwned>(stream: &mut Stream, most_bytes: usize) -> io::Result<F> {
    let read = async {
        let (length, mut bytes) = (stream.read_u32().await? as usize, Vec::new());
        if length > most_bytes {
            return Err(io::Error::other(format!("a frame is longer than the limit of {most_bytes} bytes")));
        } else if stream.take(length as u64).read_to_end(&mut bytes).await? < length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        decode(&bytes).map_err(io::Error::other)
    };
    read.await.map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => io::Error::other("the connection was closed"),
        _ => error,
    })
}

/// Writes frames until their sender is dropped. Those that wait are written together, until they pass `gather_bytes`.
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

/// Runs both directions to their ends, but not for long once `closed` has ended. A failed write needs no report: the
/// reads fail too, or the link goes silent.
pub(crate) async fn run_both(reading: impl Future, writing: impl Future, closed: oneshot::Receiver<()>) {
    tokio::select! {
        () = async { tokio::join!(async { reading.await; }, async { writing.await; }); } => {}
        () = async { let _ = closed.await; tokio::time::sleep(LINGER).await } => {}
    }
}
