//! The connections between members. Both ends must show the cluster's key, except that of a machine which is joining.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use tidepost_wire::{MEMBER_PROTOCOL, MemberFrame, MemberName};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio::time::sleep;

use super::Hub;
use super::life::Life;
use crate::member::Input;
use crate::transport::{Lobby, Stream, within};

/// For a connection and its handshake.
const PATIENCE: Duration = Duration::from_secs(3);
/// Bytes asked of a socket at a time, and gathered for one write.
const CHUNK_BYTES: usize = 256 << 10;
/// The time for a closed connection's last frames to leave.
const LINGER: Duration = Duration::from_secs(1);

/// The member's end of a connection. The coordinator's windows bound what waits in it. Dropping it closes the connection.
pub(super) struct Outlet {
    frames: mpsc::UnboundedSender<MemberFrame>,
    _open: oneshot::Sender<()>,
}

impl Outlet {
    /// If the connection has ended, the member is about to hear of it.
    pub(super) fn send(&self, frame: MemberFrame) {
        let _ = self.frames.send(frame);
    }
}

pub(super) async fn listen(hub: Arc<Hub>, listener: TcpListener) {
    let mut lobby = Lobby::default();
    loop {
        match listener.accept().await {
            Ok((socket, from)) => drop(tokio::spawn(greet(hub.clone(), socket, lobby.enter(from).0))),
            // Out of descriptors, most likely. Connections that end will free some.
            Err(_) => sleep(Duration::from_millis(100)).await,
        }
    }
}

async fn greet(hub: Arc<Hub>, socket: TcpStream, mut place: oneshot::Receiver<()>) {
    let (stream, key) = tokio::select! {
        Ok(accepted) = within(PATIENCE, hub.tls.accept(socket)) => accepted,
        _ = &mut place => return,
        () = sleep(PATIENCE) => return,
    };
    if key != hub.key.public() {
        tokio::select! {
            _ = hub.receive_joiner(stream) => {}
            _ = place => {}
        }
    } else if let Ok(life) = hub.life() {
        drop(place);
        carry(&life, stream, None).await;
    }
}

pub(super) async fn dial(life: Arc<Life>, member: MemberName, address: String) {
    let connect = async { life.hub.tls.connect(TcpStream::connect(&address).await?, MEMBER_PROTOCOL).await };
    let cause = match within(PATIENCE, connect).await {
        Ok((stream, key)) if key == life.hub.key.public() => return carry(&life, stream, Some(member)).await,
        Ok(_) => format!("{address}: what listens there is no member of this cluster"),
        Err(error) => format!("{address}: {error}"),
    };
    life.tell(Input::DialFailed { member, cause });
}

async fn carry(life: &Arc<Life>, stream: Stream, dialled: Option<MemberName>) {
    let ((frames, mut outgoing), (open, closed)) = (mpsc::unbounded_channel(), oneshot::channel());
    let Some(connection) = life.attach(Outlet { frames, _open: open }) else { return };
    life.tell(Input::Connected { connection, dialled });
    let (mut reader, mut writer) = tokio::io::split(stream);
    let reading = async {
        let mut buffer = BytesMut::new();
        let cause = loop {
            match read_some(&mut reader, &mut buffer, MemberFrame::BYTES).await {
                Ok(frames) => life.tell(Input::Received(connection, frames)),
                Err(error) => break error.to_string(),
            }
        };
        life.detach(connection, cause);
    };
    // A failed write needs no report: the reads fail too, or the link goes silent.
    let writing = async {
        let mut buffer = Vec::new();
        while let Some(first) = outgoing.recv().await {
            let mut next = Some(first);
            while let Some(frame) = next {
                frame.write_to(&mut buffer);
                next = if buffer.len() < CHUNK_BYTES { outgoing.try_recv().ok() } else { None };
            }
            write(&mut writer, &buffer).await?;
            buffer.clear();
        }
        writer.shutdown().await
    };
    tokio::select! {
        _ = async { tokio::join!(reading, writing) } => {}
        () = async { let _ = closed.await; sleep(LINGER).await } => {}
    }
}

/// Reads once, and gives the frames that this completes. There may be none.
pub(super) async fn read_some(
    reader: &mut (impl AsyncRead + Unpin),
    buffer: &mut BytesMut,
    most_bytes: usize,
) -> io::Result<Vec<MemberFrame>> {
    buffer.reserve(CHUNK_BYTES.min(most_bytes));
    match reader.read_buf(buffer).await {
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
        Ok(0) | Err(_) => Err(io::Error::other("the connection was closed")),
        Ok(_) => {
            std::iter::from_fn(|| MemberFrame::read_from(buffer, most_bytes).map_err(io::Error::other).transpose())
                .collect()
        }
    }
}

pub(super) async fn write(writer: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    writer.write_all(bytes).await?;
    writer.flush().await
}
