//! A TCP proxy on loopback that stands for a bad network between two real servers in a test. It
//! knows nothing of Tidepost's protocol, and touches only its own sockets.
//!
//! A test sets the proxy's [`Line`], its delay, speed and faults, at any time, and can cut all
//! connections. The proxy never alters or reorders bytes, and a direction that has discarded any
//! delivers no later ones. Each direction of a connection has one thread that reads and one that
//! delivers. Arrays of two are indexed by direction: from the dialler first, then to it.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

/// The reads that may wait on the line in one direction. Like many real links, it has far too much
/// buffer.
const BUFFERED_READS: usize = 4096;

/// How the line behaves, in each direction.
#[derive(Debug, Clone, Copy, Default)]
pub struct Line {
    /// The one-way delay.
    pub delay: Duration,
    /// The speed, or `None` for no limit.
    pub bits_per_s: Option<u64>,
    /// Whether bytes are silently discarded. A connection that has lost any never delivers again.
    pub swallows: bool,
    /// Whether new connections are closed at once.
    pub refuses: bool,
}

/// What the proxy's threads share.
#[derive(Default)]
struct State {
    line: Line,
    /// Every socket, for [`Proxy::cut`]. The references are weak, so that a socket closes when its
    /// threads end.
    sockets: Vec<Weak<TcpStream>>,
    /// The connections accepted so far, refused ones included.
    accepted: u64,
    /// The bytes delivered in each direction.
    bytes: [u64; 2],
    /// For each direction, how long the latest read waited behind earlier ones.
    queueing: [Duration; 2],
    /// Whether the [`Proxy`] was dropped, which ends the accepting thread.
    closed: bool,
}

/// A listening proxy. Dropping it breaks its connections and closes its port.
pub struct Proxy {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl Proxy {
    /// Listens on a free port. `target` is called for each connection, so it can follow a server
    /// that restarts on another port.
    pub fn start(target: impl Fn() -> Option<SocketAddr> + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let proxy = Self { address: listener.local_addr().unwrap(), state: Arc::default() };
        let state = proxy.state.clone();
        thread::spawn(move || {
            for near in listener.incoming().flatten() {
                let mut locked = state.lock().unwrap();
                locked.accepted += 1;
                if locked.closed {
                    return;
                }
                let far = target()
                    .filter(|_| !locked.line.refuses)
                    .and_then(|target| TcpStream::connect(target).ok());
                // Dropping the accepted socket closes it, which the dialler sees as a refusal.
                let Some(far) = far else { continue };
                let near = Arc::new(near);
                let far = Arc::new(far);
                locked.sockets.retain(|socket| socket.strong_count() > 0);
                for (direction, (from, to)) in
                    [(&near, &far), (&far, &near)].into_iter().enumerate()
                {
                    let _ = from.set_nodelay(true);
                    locked.sockets.push(Arc::downgrade(from));
                    carry(from.clone(), to.clone(), direction, state.clone());
                }
            }
        });
        proxy
    }

    pub fn address(&self) -> String {
        self.address.to_string()
    }

    pub fn set(&self, line: Line) {
        self.state.lock().unwrap().line = line;
    }

    /// Breaks every connection.
    pub fn cut(&self) {
        for socket in
            self.state.lock().unwrap().sockets.drain(..).filter_map(|socket| socket.upgrade())
        {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    /// The connections accepted so far, refused ones included.
    pub fn connections(&self) -> u64 {
        self.state.lock().unwrap().accepted
    }

    /// The bytes that have been delivered from the diallers, and to them.
    pub fn bytes(&self) -> [u64; 2] {
        self.state.lock().unwrap().bytes
    }

    /// The queueing delay on the line from the diallers, and to them.
    pub fn queueing(&self) -> [Duration; 2] {
        self.state.lock().unwrap().queueing
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.state.lock().unwrap().closed = true;
        self.cut();
        // Wakes the accepting thread, so that it sees the flag.
        let _ = TcpStream::connect(self.address);
    }
}

/// Bytes on their way through the line.
struct Packet {
    /// When the bytes are delivered.
    due: Instant,
    /// The bytes, of which there are none in the packet that ends the connection.
    bytes: Vec<u8>,
}

/// Starts the two threads that carry one direction of a connection.
fn carry(from: Arc<TcpStream>, to: Arc<TcpStream>, direction: usize, state: Arc<Mutex<State>>) {
    let (sender, receiver) = sync_channel(BUFFERED_READS);
    let delivery_state = state.clone();
    thread::spawn(move || read_packets(&from, &sender, direction, &state));
    thread::spawn(move || deliver_packets(receiver, &to, direction, &delivery_state));
}

/// Reads until the connection ends, and gives each packet the time at which the line would deliver
/// it.
fn read_packets(
    mut from: &TcpStream,
    packets: &SyncSender<Packet>,
    direction: usize,
    state: &Mutex<State>,
) {
    let mut buffer = vec![0; 64 * 1024];
    let mut free_at = Instant::now();
    let mut swallowed = false;
    loop {
        // A failed read ends the connection, as the end of its input does.
        let length = from.read(&mut buffer).unwrap_or(0);
        let line = state.lock().unwrap().line;
        swallowed |= line.swallows;
        // A slow line delivers a little every few milliseconds.
        let packet_bytes =
            line.bits_per_s.map_or(length, |rate| (rate / 8 / 500) as usize).max(256);
        let now = Instant::now();
        state.lock().unwrap().queueing[direction] = free_at.saturating_duration_since(now);
        for bytes in buffer[..length].chunks(packet_bytes).filter(|_| !swallowed) {
            let takes = line.bits_per_s.map_or(0.0, |rate| bytes.len() as f64 * 8.0 / rate as f64);
            free_at = free_at.max(now) + Duration::from_secs_f64(takes);
            let _ = packets.send(Packet { due: free_at + line.delay, bytes: bytes.to_vec() });
        }
        if length == 0 {
            if !swallowed {
                let _ =
                    packets.send(Packet { due: free_at.max(now) + line.delay, bytes: Vec::new() });
            }
            return;
        }
    }
}

/// Writes each packet when it is due.
fn deliver_packets(
    packets: Receiver<Packet>,
    mut to: &TcpStream,
    direction: usize,
    state: &Mutex<State>,
) {
    for Packet { due, bytes } in packets {
        thread::sleep(due.saturating_duration_since(Instant::now()));
        if bytes.is_empty() || to.write_all(&bytes).is_err() {
            let _ = to.shutdown(Shutdown::Write);
            return;
        }
        state.lock().unwrap().bytes[direction] += bytes.len() as u64;
    }
}
