//! The connections between members. Both ends must show the cluster's key, except that of a machine which is joining.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use tidepost_wire::{MEMBER_PROTOCOLS, MemberFrame, MemberName};
use tokio::io::{AsyncReadExt, ReadHalf};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};

use super::Hub;
use super::life::Life;
use crate::Event;
use crate::cluster::core::Input;
use crate::transport::{Guest, Lobby, Mismatch, Stream, run_both, speaks, within, write_frames};

/// For a connection and its handshake.
const PATIENCE: Duration = Duration::from_secs(3);
/// Bytes asked of a socket at a time, and gathered for one write.
const CHUNK_BYTES: usize = 256 << 10;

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
        tokio::spawn(greet(hub.clone(), lobby.accept(&listener).await.0));
    }
}

async fn greet(hub: Arc<Hub>, Guest { socket, from, mut place }: Guest) {
    let accepted = tokio::select! {
        accepted = within(PATIENCE, hub.tls.accept(socket)) => accepted,
        _ = &mut place => return,
    };
    let (stream, key) = match accepted {
        Ok(accepted) => accepted,
        Err(ref error) if let Some(mismatch) = Mismatch::inside(error) => {
            let detail = format!("a connection from {from} to the port for members: {mismatch}");
            return (hub.observer)(&Event::Refused { peer: None, reason: Mismatch::REASON, detail });
        }
        Err(_) => return,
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
    let cause = match within(PATIENCE, life.hub.tls.dial(&address, MEMBER_PROTOCOLS)).await {
        Ok((stream, key)) if key == life.hub.key.public() => return carry(&life, stream, Some(member)).await,
        Ok(_) => format!("{address}: what listens there is no member of this cluster"),
        Err(error) => format!("{address}: {error}"),
    };
    life.tell(Input::DialFailed { member, cause });
}

async fn carry(life: &Arc<Life>, stream: Stream, dialled: Option<MemberName>) {
    let ((frames, outgoing), (open, closed)) = (mpsc::unbounded_channel(), oneshot::channel());
    let Some(connection) = life.attach(Outlet { frames, _open: open }) else { return };
    life.tell(Input::Connected { connection, dialled, is_outdated: !speaks(&stream, MEMBER_PROTOCOLS[0]) });
    let (mut reader, writer) = tokio::io::split(stream);
    let reading = async {
        let mut buffer = BytesMut::new();
        let cause = loop {
            match read_some(&mut reader, &mut buffer).await {
                Ok(frames) => life.tell(Input::Received(connection, frames)),
                Err(error) => break error.to_string(),
            }
        };
        life.detach(connection, cause);
    };
    run_both(reading, write_frames(writer, outgoing, CHUNK_BYTES, MemberFrame::write_to), closed).await;
}

/// Reads once, and gives the frames that this completes. There may be none.
async fn read_some(reader: &mut ReadHalf<Stream>, buffer: &mut BytesMut) -> io::Result<Vec<MemberFrame>> {
    buffer.reserve(CHUNK_BYTES);
    match reader.read_buf(buffer).await {
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error),
        Ok(0) | Err(_) => Err(io::Error::other("the connection was closed")),
        Ok(_) => std::iter::from_fn(|| {
            MemberFrame::read_from(buffer, MemberFrame::BYTES).map_err(io::Error::other).transpose()
        })
        .collect(),
    }
}
