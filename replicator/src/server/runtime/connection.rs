//! Carrying frames between one TLS connection and the engine.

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

/// Bytes asked of a socket at a time.
const READ_BYTES: usize = 256 * 1024;
/// Frames are written together until they pass this. So a piece gets TLS records of its own, and the
/// peer can ack it without waiting for the next.
const WRITE_BYTES: usize = 1024;
/// How often the engine hears of bytes that have not made a whole record yet.
const SIGN_OF_LIFE: Duration = Duration::from_millis(20);
/// Reads of one connection that may wait for the engine.
const READS_AHEAD: usize = 16;
/// What may wait to be written besides two windows of data: notices for a whole share, and outcomes.
const CONTROL_BYTES: usize = 96 << 20;

/// The engine's end of a connection. Dropping it closes the connection.
pub(super) struct Outlet {
    frames: mpsc::UnboundedSender<Frame>,
    waiting_bytes: Arc<AtomicUsize>,
    most_bytes: usize,
    _open: oneshot::Sender<()>,
}

impl Outlet {
    /// Gives false if more is waiting than a peer that reads could have left there.
    pub(super) fn send(&self, frame: Frame) -> bool {
        let waiting = self.waiting_bytes.fetch_add(frame.weight(), Ordering::Relaxed);
        // If the connection has ended, the engine is about to hear of it.
        let _ = self.frames.send(frame);
        waiting <= self.most_bytes
    }
}

/// Runs a connection to its end. `window_bytes` is the peer's, and a stranger has none: the engine
/// answers it, and nothing more that it sends is kept or decoded.
pub(super) async fn carry(
    stream: Stream,
    id: ConnectionId,
    connected: Input,
    window_bytes: Option<u64>,
    mailbox: &Mailbox,
) {
    let ((frames, outgoing), (open, closed)) = (mpsc::unbounded_channel(), oneshot::channel());
    let (waiting_bytes, most_bytes) =
        (Arc::new(AtomicUsize::new(0)), 2 * window_bytes.unwrap_or(0) as usize + CONTROL_BYTES);
    let outlet = Outlet { frames, waiting_bytes: waiting_bytes.clone(), most_bytes, _open: open };
    mailbox.post(Message::Connected(id, outlet, connected));
    let has_read = stream.get_ref().0.has_read.clone();
    let (mut reader, writer) = tokio::io::split(stream);
    // Reading goes on to the end, because closing with bytes unread would destroy our goodbye.
    let reading = async {
        let last = match window_bytes {
            Some(_) => read(id, &mut reader, &has_read, mailbox).await,
            None => Input::Disconnected { connection: id, cause: "it was not a peer when it connected".into() },
        };
        mailbox.post(Message::Input(last));
        tokio::io::copy(&mut reader, &mut tokio::io::sink()).await
    };
    let append = |frame: &Frame, buffer: &mut Vec<u8>| {
        frame.write_to(buffer);
        waiting_bytes.fetch_sub(frame.weight(), Ordering::Relaxed);
    };
    run_both(reading, write_frames(writer, outgoing, WRITE_BYTES, append), closed).await;
}

/// Passes frames to the engine, and gives the input that ends the connection.
async fn read(
    connection: ConnectionId,
    reader: &mut ReadHalf<Stream>,
    has_read: &AtomicBool,
    mailbox: &Mailbox,
) -> Input {
    let (ahead, mut buffer) = (Arc::new(Semaphore::new(READS_AHEAD)), BytesMut::new());
    loop {
        let turn = ahead.clone().acquire_owned().await.expect("the semaphore is never closed");
        buffer.reserve(READ_BYTES);
        let cause = match or_sign_of_life(reader.read_buf(&mut buffer), has_read).await {
            Some(Ok(0)) => Some("the connection was closed".into()),
            Some(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => Some("the connection was cut".into()),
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
        mailbox.post(Message::Received(Input::Received(connection, frames), turn));
        if let Some(error) = garbled {
            return Input::Garbled(connection, error);
        }
    }
}

/// Gives up on `read`, which must be safe to cancel, when the socket gets bytes that do not finish it.
async fn or_sign_of_life<T>(read: impl Future<Output = T>, has_read: &AtomicBool) -> Option<T> {
    let (mut read, began) = (std::pin::pin!(read), Instant::now());
    std::future::poll_fn(|cx| match (read.as_mut().poll(cx), has_read.swap(false, Ordering::Relaxed)) {
        (Poll::Pending, true) if began.elapsed() >= SIGN_OF_LIFE => Poll::Ready(None),
        (result, _) => result.map(Some),
    })
    .await
}
