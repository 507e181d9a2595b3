//! Tracks what one HTTP connection is doing, which decides its timeout and whether the listener may
//! close it to make room.
//!
//! hyper does not say whether a connection is idle, reading a head or writing an answer, so this
//! module infers that by wrapping the socket and the answer's body. A request that is with its
//! handler is never timed out or evicted (closed to make room). A client that stops reading its
//! answer is *paused*, and may stay so for as long as the memory for paused clients lasts.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, sleep_until};

/// How long a connection is kept with no request. Load balancers keep theirs for 60 s, and must be
/// the first to close.
pub(super) const IDLE_TIME: Duration = Duration::from_secs(75);
/// The time for a TLS handshake, and for a request's head from its first byte.
pub(super) const HEAD_TIME: Duration = Duration::from_secs(10);
/// A client that takes nothing of its answer for this long is paused, and its answer counts against
/// [`PAUSED_BYTES`].
pub(super) const PAUSED_AFTER: Duration = Duration::from_secs(30);
/// The memory that the paused clients of one listener may hold, for as long as they like.
pub(super) const PAUSED_BYTES: usize = 64 << 20;
/// The least that a paused client counts for, which bounds the number of such clients.
const LEAST_PAUSED_BYTES: usize = 256 << 10;

/// Where a connection is in its cycle of requests. `Evicted` is final.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// No byte of the next request has come since this time.
    Idle(Instant),
    /// A request's head has been arriving since this time.
    Head(Instant),
    /// A request is with its handler, or its answer's body is being produced.
    Answering,
    /// hyper has all of the answer, and has yet to write some of it.
    Flushing,
    /// The listener is closing the connection, so no request may begin.
    Evicted,
}

/// What is behind an [`Activity`]'s lock.
struct State {
    phase: Phase,
    /// The connection's share of the limit on requests, from a request's head until its answer has
    /// been written.
    request_permit: Option<OwnedSemaphorePermit>,
    /// Since when the socket has taken no byte that was offered.
    stalled_since: Option<Instant>,
    /// The size of the last piece of an answer, which stays in memory until all of it is written.
    piece_bytes: usize,
    /// This connection's part of [`PAUSED_BYTES`], while its client is paused.
    paused_permit: Option<OwnedSemaphorePermit>,
}

/// Why a connection has run out of time.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Timeout {
    /// No request came within [`IDLE_TIME`].
    Idle,
    /// A request's head took longer than [`HEAD_TIME`].
    Head,
    /// The client stopped reading, and other paused clients have all of [`PAUSED_BYTES`].
    Paused,
}

/// One connection's state, shared by its socket, its service and its listener.
#[derive(Clone)]
pub(super) struct Activity(Arc<Mutex<State>>);

impl Activity {
    pub(super) fn new() -> Self {
        let phase = Phase::Idle(Instant::now());
        let state = State {
            phase,
            request_permit: None,
            stalled_since: None,
            piece_bytes: 0,
            paused_permit: None,
        };
        Self(Arc::new(Mutex::new(state)))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Since when the connection has waited for a request, unless it has one.
    pub(super) fn waiting_since(&self) -> Option<Instant> {
        match self.state().phase {
            Phase::Idle(since) | Phase::Head(since) => Some(since),
            Phase::Answering | Phase::Flushing | Phase::Evicted => None,
        }
    }

    /// Bars further requests and returns true, unless a request is in progress.
    pub(super) fn try_evict(&self) -> bool {
        let mut state = self.state();
        if matches!(state.phase, Phase::Idle(_) | Phase::Head(_)) {
            state.phase = Phase::Evicted;
        }
        state.phase == Phase::Evicted
    }

    /// Notes that a request's head has come, and tries to take a permit for it.
    pub(super) fn begin_request(&self, request_permits: &Arc<Semaphore>) -> Admission {
        let mut state = self.state();
        if state.phase == Phase::Evicted {
            return Admission::Evicted;
        }
        state.phase = Phase::Answering;
        // A pipelined request goes on under the permit of the one before it.
        if state.request_permit.is_none() {
            state.request_permit = request_permits.clone().try_acquire_owned().ok();
        }
        if state.request_permit.is_some() { Admission::WithinLimit } else { Admission::OverLimit }
    }

    /// Returns once the connection is to be closed. `paused_memory` is what is left of
    /// [`PAUSED_BYTES`].
    pub(super) async fn timed_out(&self, paused_memory: &Arc<Semaphore>) -> Timeout {
        loop {
            let now = Instant::now();
            // No timeout is shorter than this, so one that starts during the sleep cannot end
            // during it.
            let next_look = now + HEAD_TIME;
            match self.deadline() {
                Some((deadline, _)) if deadline > now => sleep_until(deadline.min(next_look)).await,
                Some((_, Timeout::Paused)) if self.try_pause(paused_memory) => {}
                Some((_, timeout)) => return timeout,
                None => sleep_until(next_look).await,
            }
        }
    }

    /// The timeout that applies in the present phase, if any, and when it runs out.
    fn deadline(&self) -> Option<(Instant, Timeout)> {
        let state = self.state();
        match (state.phase, state.stalled_since) {
            (Phase::Idle(since), _) => Some((since + IDLE_TIME, Timeout::Idle)),
            (Phase::Head(since), _) => Some((since + HEAD_TIME, Timeout::Head)),
            (_, Some(since)) if state.paused_permit.is_none() => {
                Some((since + PAUSED_AFTER, Timeout::Paused))
            }
            _ => None,
        }
    }

    /// Reserves memory for the answer of a client that has stopped reading. Returns false if there
    /// is none.
    fn try_pause(&self, paused_memory: &Arc<Semaphore>) -> bool {
        let mut state = self.state();
        let bytes = state.piece_bytes.clamp(LEAST_PAUSED_BYTES, PAUSED_BYTES);
        state.paused_permit = paused_memory.clone().try_acquire_many_owned(bytes as u32).ok();
        state.paused_permit.is_some()
    }

    /// The first byte after an idle time begins a request's head.
    fn note_read(&self) {
        let mut state = self.state();
        if matches!(state.phase, Phase::Idle(_)) {
            state.phase = Phase::Head(Instant::now());
        }
    }

    /// Starts or ends a stall, by whether the socket took the write. Passes the result on.
    fn note_write<T>(&self, written: Poll<T>) -> Poll<T> {
        let mut state = self.state();
        if written.is_ready() {
            state.stalled_since = None;
            state.paused_permit = None;
        } else {
            state.stalled_since.get_or_insert_with(Instant::now);
        }
        written
    }

    /// A flush after the whole answer ends the request.
    fn note_flushed(&self) {
        let mut state = self.state();
        if state.phase == Phase::Flushing {
            state.phase = Phase::Idle(Instant::now());
            state.request_permit = None;
            state.piece_bytes = 0;
        }
    }
}

/// Whether a request may begin.
#[derive(Clone, Copy)]
pub(super) enum Admission {
    WithinLimit,
    /// The limit on requests is reached, so only an exempt request is served.
    OverLimit,
    /// The listener has already chosen this connection to close.
    Evicted,
}

/// An answer's body, which tells its connection's [`Activity`] when hyper has taken all of it.
pub(super) struct WatchedBody {
    pub(super) body: Body,
    pub(super) activity: Activity,
}

impl HttpBody for WatchedBody {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if let Some(Ok(frame)) = &frame
            && let Some(piece) = frame.data_ref()
        {
            self.activity.state().piece_bytes = piece.len();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for WatchedBody {
    fn drop(&mut self) {
        let mut state = self.activity.state();
        if state.phase == Phase::Answering {
            state.phase = Phase::Flushing;
        }
    }
}

/// A socket that tells its connection's [`Activity`] what passes.
pub(super) struct WatchedSocket<S> {
    pub(super) socket: S,
    pub(super) activity: Activity,
}

impl<S: AsyncRead + Unpin> AsyncRead for WatchedSocket<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.socket).poll_read(cx, buffer))?;
        self.activity.note_read();
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for WatchedSocket<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.socket).poll_write(cx, bytes);
        self.activity.note_write(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.socket).poll_write_vectored(cx, slices);
        self.activity.note_write(written)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    /// hyper flushes the socket only once its own buffer is empty, so all that it had is then
    /// written.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.socket).poll_flush(cx);
        ready!(self.activity.note_write(flushed))?;
        self.activity.note_flushed();
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let shut = Pin::new(&mut self.socket).poll_shutdown(cx);
        self.activity.note_write(shut)
    }
}
