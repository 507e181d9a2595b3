//! The client of a live read, which gets a stream's new records as server-sent events.

use http_body_util::BodyExt;
use hyper::body::Incoming;

use super::http::Target;

/// A reader of the server-sent events of a binary stream, whose data is one line of base64.
pub(crate) struct Events {
    body: Incoming,
    /// The bytes received and not yet parsed.
    text: Vec<u8>,
}

impl Events {
    /// Begins the live read at `path`.
    pub(crate) async fn open(target: &Target, path: &str) -> Self {
        Self { body: target.get(path).await.into_body(), text: Vec::new() }
    }

    /// Waits for the next `data` event, and gives its base64. Events of other kinds are skipped.
    pub(crate) async fn next_data(&mut self) -> Vec<u8> {
        loop {
            while let Some(end) = self.text.windows(2).position(|pair| pair == b"\n\n") {
                let event: Vec<_> = self.text.drain(..end + 2).collect();
                if let Some(data) = event[..end].strip_prefix(b"event: data\ndata:") {
                    // The event's id follows on a line of its own.
                    return data.iter().copied().take_while(|byte| *byte != b'\n').collect();
                }
            }
            let frame = self.body.frame().await.expect("the events ended").unwrap();
            self.text.extend_from_slice(&frame.into_data().unwrap_or_default());
        }
    }
}
