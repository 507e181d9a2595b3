//! Sockets: listening, dialling, and carrying frames between a connection and the engine.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::BytesMut;
use tidepost_wire::{Frame, PublicKey, ServerName};
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Handle;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio::time::{sleep, timeout};

use super::engine::{Mailbox, Message};
use super::tls::{Stream, Tls};
use crate::protocol::{ConnectionId, Input};
use crate::{Event, LinkSettings, PeerSettings};

/// Connections that have not finished their TLS handshake.
const HANDSHAKES: usize = 256;
/// Bytes asked of a socket at a time, and written to one at a time.
const CHUNK_BYTES: usize = 256 * 1024;
/// Reads of one connection that may wait for the engine.
const READS_AHEAD: usize = 16;
/// The time for a closed connection's last frames to leave.
const LINGER: Duration = Duration::from_secs(1);

/// The engine's end of a connection. Dropping it closes the connection.
pub(super) struct Outlet {
    frames: mpsc::UnboundedSender<Frame>,
    _open: oneshot::Sender<()>,
}

impl Outlet {
    /// The window bounds the data that waits here, and each other frame answers one of the peer's.
    pub(super) fn send(&self, frame: Frame) {
        // If the connection has ended, the engine is about to hear of it.
        let _ = self.frames.send(frame);
    }
}

#[derive(Clone)]
pub(super) struct Network {
    runtime: Handle,
    tls: Tls,
    mailbox: Mailbox,
    connections: Arc<AtomicU64>,
}

impl Network {
    pub(super) fn new(runtime: Handle, tls: Tls, mailbox: Mailbox) -> Self {
        Self { runtime, tls, mailbox, connections: Arc::default() }
    }

    pub(super) async fn listen(self, listener: TcpListener) {
        let handshakes = Arc::new(Semaphore::new(HANDSHAKES));
        loop {
            let Ok((socket, from)) = listener.accept().await else {
                // Out of descriptors, most likely. Connections that end will free some.
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let Ok(permit) = handshakes.clone().try_acquire_owned() else {
                self.refused(
                    "too_many_handshakes",
                    format!("a connection from {from}: {HANDSHAKES} others are starting"),
                );
                continue;
            };
            let network = self.clone();
            tokio::spawn(async move {
                let accepted = within(LinkSettings::default().handshake_time(), network.tls.accept(socket)).await;
                drop(permit);
                match accepted {
                    Ok((stream, key)) => network.carry(stream, key, None).await,
                    Err(error) => network.refused("handshake", format!("a connection from {from}: {error}")),
                }
            });
        }
    }

    fn refused(&self, reason: &'static str, detail: String) {
        self.mailbox.post(Message::Report(Event::Refused { peer: None, reason, detail }));
    }

    /// Tries each address in turn. Names are resolved anew each time.
    pub(super) fn dial(&self, peer: ServerName, settings: PeerSettings) {
        let network = self.clone();
        self.runtime.spawn(async move {
            let mut failures = Vec::new();
            for address in &settings.addresses {
                let connect = async { network.tls.connect(TcpStream::connect(address).await?, settings.key).await };
                match within(settings.link.handshake_time(), connect).await {
                    Ok((stream, key)) => return network.carry(stream, key, Some(peer)).await,
                    Err(error) => failures.push(format!("{address}: {error}")),
                }
            }
            network.mailbox.post(Message::Input(Input::DialFailed { peer, cause: failures.join("; ") }));
        });
    }

    async fn carry(&self, stream: Stream, key: PublicKey, dialled: Option<ServerName>) {
        let connection = ConnectionId(self.connections.fetch_add(1, Ordering::Relaxed));
        let ((frames, outgoing), (open, closed)) = (mpsc::unbounded_channel(), oneshot::channel());
        let connected = Input::Connected { connection, key: Box::new(key), dialled };
        self.mailbox.post(Message::Connected(connection, Outlet { frames, _open: open }, connected));
        let (reader, writer) = tokio::io::split(stream);
        let reading = async {
            let last = self.read(connection, reader).await;
            self.mailbox.post(Message::Input(last));
        };
        // Reading goes on to the end, because closing with bytes unread would destroy our goodbye.
        // A failed write needs no report: the reads fail too, or the link goes silent.
        tokio::select! {
            _ = async { tokio::join!(reading, write(writer, outgoing)) } => {}
            () = async { let _ = closed.await; sleep(LINGER).await } => {}
        }
    }

    /// Passes frames to the engine, and gives the input that ends the connection.
    async fn read(&self, connection: ConnectionId, mut reader: ReadHalf<Stream>) -> Input {
        let (ahead, mut buffer) = (Arc::new(Semaphore::new(READS_AHEAD)), BytesMut::new());
        loop {
            let turn = ahead.clone().acquire_owned().await.expect("the semaphore is never closed");
            buffer.reserve(CHUNK_BYTES);
            let cause = match reader.read_buf(&mut buffer).await {
                Ok(0) => Some("the connection was closed".into()),
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Some("the connection was cut".into()),
                Err(error) => Some(error.to_string()),
                Ok(_) => None,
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
            self.mailbox.post(Message::Received(Input::Received(connection, frames), turn));
            if let Some(error) = garbled {
                return Input::Garbled(connection, error);
            }
        }
    }
}

async fn write(mut writer: WriteHalf<Stream>, mut frames: mpsc::UnboundedReceiver<Frame>) -> io::Result<()> {
    let mut buffer = Vec::new();
    while let Some(frame) = frames.recv().await {
        buffer.clear();
        frame.write_to(&mut buffer);
        while buffer.len() < CHUNK_BYTES
            && let Ok(frame) = frames.try_recv()
        {
            frame.write_to(&mut buffer);
        }
        writer.write_all(&buffer).await?;
        writer.flush().await?;
    }
    writer.shutdown().await
}

async fn within<T>(limit: Duration, work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    timeout(limit, work).await.unwrap_or_else(|_| Err(io::Error::other(format!("no answer within {limit:?}"))))
}
