//! Carries frames between one established TLS connection to a peer (another server) and the engine,
//! which runs the protocol's state machine.
//!
//! Each connection is one tokio task, which decodes frames and posts them to the engine's mailbox,
//! and writes those that the engine sends. It decides nothing of the protocol. Memory is bounded
//! both ways: reading pauses while the engine is behind, and a peer that does not read is reported
//! to the engine.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use tidepost_wire::Frame;
use tokio::io::{AsyncReadExt, ReadHalf};
use tokio::sync::{Semaphore, mpsc, oneshot};

use super::mailbox::{Mailbox, Message};
use crate::server::core::{ConnectionId, Input};
use crate::transport::{Stream, run_both, write_frames};

/// The bytes that are asked of a socket at a time.
const READ_BYTES: usize = 256 * 1024;
/// Frames are gathered for one write until they pass this size. So each piece of a message gets TLS
/// records of its own, and the peer can ack it without waiting for the next.
const WRITE_BYTES: usize = 1024;
/// The least time between two reports of bytes that have not made a whole TLS record yet. On a slow
/// line they show that the peer is alive.
const PARTIAL_RECORD_EVERY: Duration = Duration::from_millis(20);
/// How many reads of one connection may wait for the engine.
const READS_AHEAD: usize = 16;
/// What may wait to be written besides two windows of data. It allows for the frames that no window
/// limits: the notices that streams have committed, and the outcomes of writes.
const CONTROL_BYTES: usize = 96 << 20;

/// The engine's end of a connection. Dropping it closes the connection.
pub(super) struct FrameSender {
    frames: mpsc::UnboundedSender<Frame>,
    /// The approximate memory of the frames that have been queued and not yet encoded.
    waiting_bytes: Arc<AtomicUsize>,
    /// The limit for `waiting_bytes`.
    most_bytes: usize,
    /// Dropping this sender tells the connection's task to end.
    _open: oneshot::Sender<()>,
}

/// More frames wait to be written than a peer that reads could have left there.
pub(super) struct Overflow;

impl FrameSender {
    /// Queues a frame. After an error the caller must close the connection.
    pub(super) fn send(&self, frame: Frame) -> Result<(), Overflow> {
        let waiting = self.waiting_bytes.fetch_add(frame.memory_bytes(), Ordering::Relaxed);
        // If the connection has ended, the engine is about to hear of it.
        let _ = self.frames.send(frame);
        if waiting <= self.most_bytes { Ok(()) } else { Err(Overflow) }
    }
}

/// Announces a connection to the engine with the input `connected`, and runs it to its end.
///
/// `window_bytes` is the peer's send window. It is `None` for a stranger, whose key is not a
/// peer's. The engine may answer a stranger, but nothing more that it sends is decoded.
pub(super) async fn carry(
    stream: Stream,
    id: ConnectionId,
    connected: Input,
    window_bytes: Option<u64>,
    mailbox: &Mailbox,
) {
    let (frames, outgoing) = mpsc::unbounded_channel();
    let (open, closed) = oneshot::channel();
    let waiting_bytes = Arc::new(AtomicUsize::new(0));
    let most_bytes = 2 * window_bytes.unwrap_or(0) as usize + CONTROL_BYTES;
    let sender =
        FrameSender { frames, waiting_bytes: waiting_bytes.clone(), most_bytes, _open: open };
    mailbox.post(Message::Connected(id, sender, connected));
    let has_read = stream.get_ref().0.has_read.clone();
    let (mut reader, writer) = tokio::io::split(stream);
    // Reading goes on to the end, because closing with bytes unread would reset the connection, and
    // the peer could lose our last frames.
    let reading = async {
        let last = match window_bytes {
            Some(_) => read(id, &mut reader, &has_read, mailbox).await,
            None => Input::Disconnected {
                connection: id,
                cause: "it was not a peer when it connected".into(),
            },
        };
        mailbox.post_input(last);
        tokio::io::copy(&mut reader, &mut tokio::io::sink()).await
    };
    let append = |frame: &Frame, buffer: &mut Vec<u8>| {
        frame.write_to(buffer);
        waiting_bytes.fetch_sub(frame.memory_bytes(), Ordering::Relaxed);
    };
    run_both(reading, write_frames(writer, outgoing, WRITE_BYTES, append), closed).await;
}

/// Passes frames to the engine, and returns the input that ends the connection.
async fn read(
    connection: ConnectionId,
    reader: &mut ReadHalf<Stream>,
    has_read: &AtomicBool,
    mailbox: &Mailbox,
) -> Input {
    let ahead = Arc::new(Semaphore::new(READS_AHEAD));
    let mut buffer = BytesMut::new();
    loop {
        let permit = ahead.clone().acquire_owned().await.expect("the semaphore is never closed");
        buffer.reserve(READ_BYTES);
        let cause = match or_partial_record(reader.read_buf(&mut buffer), has_read).await {
            Some(Ok(0)) => Some("the connection was closed".into()),
            Some(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => {
                Some("the connection was cut".into())
            }
            Some(Err(error)) => Some(error.to_string()),
            Some(Ok(_)) | None => None,
        };
        if let Some(cause) = cause {
            return Input::Disconnected { connection, cause };
        }
        let mut frames = Vec::new();
        let garbled = loop {
            match Frame::read_from(&mut buffer) {
                Ok(Some(frame)) => frames.push(frame),
                Ok(None) => break None,
                Err(error) => break Some(error),
            }
        };
        mailbox.post(Message::Received(Input::Received(connection, frames), permit));
        if let Some(error) = garbled {
            return Input::Garbled(connection, error);
        }
    }
}

/// Waits for `read`, which must be safe to cancel. It returns `None` instead if the socket gets
/// bytes that do not finish the read.
async fn or_partial_record<T>(read: impl Future<Output = T>, has_read: &AtomicBool) -> Option<T> {
    let mut read = std::pin::pin!(read);
    let began = Instant::now();
    std::future::poll_fn(|cx| {
        let polled = read.as_mut().poll(cx);
        let got_bytes = has_read.swap(false, Ordering::Relaxed);
        if polled.is_pending() && got_bytes && began.elapsed() >= PARTIAL_RECORD_EVERY {
            Poll::Ready(None)
        } else {
            polled.map(Some)
        }
    })
    .await
}
