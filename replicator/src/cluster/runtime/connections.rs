//! The TLS connections between the members of a cluster: accepting, dialling, and carrying frames
//! between each socket and the `MemberInstance`, which runs this member's state machine. Frames are
//! only encoded and decoded here.
//!
//! The leader, called the coordinator, dials the standbys. A connection reaches the instance only
//! if its other end has proved that it holds the cluster's key. Any other key may only present an
//! invite to join.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use tidepost_wire::{MEMBER_PROTOCOLS, MemberFrame, MemberName};
use tokio::io::{AsyncReadExt, ReadHalf};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, oneshot};

use super::instance::MemberInstance;
use super::joining;
use super::shared::Shared;
use crate::api::Event;
use crate::cluster::core::Input;
use crate::transport::{
    Incoming, Mismatch, PendingHandshakes, Stream, run_both, within, write_frames,
};

/// The time limit for making a connection, with its TLS handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(3);
/// The bytes that are asked of a socket at a time, and that are gathered for one write.
const BUFFER_BYTES: usize = 256 << 10;

/// The instance's end of a connection. Dropping it closes the connection.
pub(super) struct FrameSender {
    /// The queue has no bound of its own. The coordinator's send windows limit what waits in it.
    frames: mpsc::UnboundedSender<MemberFrame>,
    /// Dropping this sender tells the connection's task to end.
    _open: oneshot::Sender<()>,
}

impl FrameSender {
    /// Queues a frame. If the connection has ended the frame is lost, and the member is told soon.
    pub(super) fn send(&self, frame: MemberFrame) {
        let _ = self.frames.send(frame);
    }
}

/// Accepts connections until this task is aborted.
pub(super) async fn listen(shared: Arc<Shared>, listener: TcpListener) {
    let mut pending = PendingHandshakes::default();
    loop {
        let (incoming, _evicted) = pending.accept(&listener).await;
        tokio::spawn(accept(shared.clone(), incoming));
    }
}

/// Runs the handshake of an incoming connection, and then serves a member or a machine that joins.
async fn accept(shared: Arc<Shared>, incoming: Incoming) {
    let Incoming { socket, from, mut eviction } = incoming;
    let (own_key, tls) = shared.keys.active();
    let accepted = tokio::select! {
        accepted = within(HANDSHAKE_TIMEOUT, tls.accept(socket)) => accepted,
        _ = &mut eviction => return,
    };
    let (stream, key) = match accepted {
        Ok(accepted) => accepted,
        Err(error) => {
            if let Some(mismatch) = Mismatch::inside(&error) {
                let detail =
                    format!("a connection from {from} to the port for members: {mismatch}");
                (shared.observer)(&Event::Refused { peer: None, reason: Mismatch::REASON, detail });
            }
            return;
        }
    };
    // An offered key is used only once the role log names it, which this member may not have read.
    // The coordinator refuses this connection for its old key, and dials again.
    shared.use_key(&key.to_string());
    // Between two instances a member's connection is just dropped, and the coordinator dials again.
    if key != own_key.public() || key != shared.keys.active().0.public() {
        tokio::select! {
            _ = joining::serve_joiner(&shared, stream) => {}
            _ = eviction => {}
        }
    } else if let Ok(instance) = shared.instance() {
        drop(eviction);
        carry(&instance, stream, None).await;
    }
}

/// Dials a member, and carries the connection to its end or tells the instance why there is none.
pub(super) async fn dial(instance: Arc<MemberInstance>, member: MemberName, address: String) {
    let (own_key, tls) = instance.shared.keys.active();
    let cause = match within(HANDSHAKE_TIMEOUT, tls.dial(&address, MEMBER_PROTOCOLS)).await {
        Ok((stream, key)) if key == own_key.public() => {
            return carry(&instance, stream, Some(member)).await;
        }
        Ok(_) => format!("{address}: what listens there is no member of this cluster"),
        Err(error) => format!("{address}: {error}"),
    };
    instance.handle(Input::DialFailed { member, cause });
}

/// Passes frames in both directions until the connection ends.
async fn carry(instance: &Arc<MemberInstance>, stream: Stream, dialled: Option<MemberName>) {
    let (frames, outgoing) = mpsc::unbounded_channel();
    let (open, closed) = oneshot::channel();
    let Some(connection) = instance.attach(FrameSender { frames, _open: open }) else { return };
    instance.handle(Input::Connected { connection, dialled });
    let (mut reader, writer) = tokio::io::split(stream);
    let reading = async {
        let mut buffer = BytesMut::new();
        let cause = loop {
            match read_frames(&mut reader, &mut buffer).await {
                Ok(frames) => instance.handle(Input::Received(connection, frames)),
                Err(error) => break error.to_string(),
            }
        };
        instance.detach(connection, cause);
    };
    run_both(reading, write_frames(writer, outgoing, BUFFER_BYTES, MemberFrame::write_to), closed)
        .await;
}

/// Reads once, and returns the frames that this completes. There may be none.
async fn read_frames(
    reader: &mut ReadHalf<Stream>,
    buffer: &mut BytesMut,
) -> io::Result<Vec<MemberFrame>> {
    buffer.reserve(BUFFER_BYTES);
    match reader.read_buf(buffer).await {
        Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => return Err(error),
        Ok(0) | Err(_) => return Err(io::Error::other("the connection was closed")),
        Ok(_) => {}
    }
    let mut frames = Vec::new();
    while let Some(frame) =
        MemberFrame::read_from(buffer, MemberFrame::BYTES).map_err(io::Error::other)?
    {
        frames.push(frame);
    }
    Ok(frames)
}
