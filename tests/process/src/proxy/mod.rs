//! A TCP proxy on loopback that can delay, throttle, cut and swallow.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc::sync_channel;
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::{Duration, Instant};

/// Reads that may wait on the line in one direction. Like many real links, it has far too much buffer.
const BUFFERED_READS: usize = 4096;

/// How the line behaves, in each direction.
#[derive(Debug, Clone, Copy, Default)]
pub struct Line {
    /// One way.
    pub delay: Duration,
    pub bits_per_s: Option<u64>,
    /// Everything is discarded, on the connections that see it, for good. Nobody is told.
    pub swallows: bool,
    /// New connections are closed at once.
    pub refuses: bool,
}

#[derive(Default)]
struct State {
    line: Line,
    /// Each is closed once nothing is carried from it or to it any more.
    sockets: Vec<Weak<TcpStream>>,
    accepted: u64,
    /// From the dialler, and to it.
    bytes: [u64; 2],
    /// For the same: how long the latest read waited behind earlier ones.
    queueing: [Duration; 2],
    closed: bool,
}

pub struct Proxy {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
}

impl Proxy {
    /// `target` is asked anew for each connection.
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
                let far = target().filter(|_| !locked.line.refuses).and_then(|target| TcpStream::connect(target).ok());
                let Some(far) = far else { continue };
                let (near, far) = (Arc::new(near), Arc::new(far));
                locked.sockets.retain(|socket| socket.strong_count() > 0);
                for (direction, (from, to)) in [(&near, &far), (&far, &near)].into_iter().enumerate() {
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
        for socket in self.state.lock().unwrap().sockets.drain(..).filter_map(|socket| socket.upgrade()) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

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
        let _ = TcpStream::connect(self.address);
    }
}

fn carry(from: Arc<TcpStream>, to: Arc<TcpStream>, direction: usize, state: Arc<Mutex<State>>) {
    let (on_the_line, arriving) = sync_channel::<(Instant, Vec<u8>)>(BUFFERED_READS);
    let counted = state.clone();
    thread::spawn(move || {
        let (mut buffer, mut free_at, mut swallowed) = (vec![0; 64 * 1024], Instant::now(), false);
        loop {
            let length = (&*from).read(&mut buffer).unwrap_or(0);
            let line = state.lock().unwrap().line;
            swallowed |= line.swallows;
            // A slow line delivers a little every few milliseconds.
            let packet = line.bits_per_s.map_or(length, |rate| (rate / 8 / 500) as usize).max(256);
            let now = Instant::now();
            state.lock().unwrap().queueing[direction] = free_at.saturating_duration_since(now);
            for bytes in buffer[..length].chunks(packet).filter(|_| !swallowed) {
                let takes = line.bits_per_s.map_or(0.0, |rate| bytes.len() as f64 * 8.0 / rate as f64);
                free_at = free_at.max(now) + Duration::from_secs_f64(takes);
                let _ = on_the_line.send((free_at + line.delay, bytes.to_vec()));
            }
            if length == 0 {
                let _ = (!swallowed).then(|| on_the_line.send((free_at.max(now) + line.delay, Vec::new())));
                return;
            }
        }
    });
    thread::spawn(move || {
        for (due, bytes) in arriving {
            thread::sleep(due.saturating_duration_since(Instant::now()));
            if bytes.is_empty() || (&*to).write_all(&bytes).is_err() {
                let _ = to.shutdown(Shutdown::Write);
                return;
            }
            counted.lock().unwrap().bytes[direction] += bytes.len() as u64;
        }
    });
}
