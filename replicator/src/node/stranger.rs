//! The few frames that pass before a key is trusted. They are small, so that a stranger can make us hold little.

use std::io;

use bytes::BytesMut;
use tidepost_wire::Frame;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::transport::Stream;

/// Room for the longest lineage.
const FRAME_BYTES: usize = 64 << 10;

pub(super) struct Introduction<'a> {
    stream: &'a mut Stream,
}

impl<'a> Introduction<'a> {
    pub(super) fn on(stream: &'a mut Stream) -> Self {
        Self { stream }
    }

    pub(super) async fn say(&mut self, frame: &Frame) -> io::Result<()> {
        let mut bytes = Vec::new();
        frame.write_to(&mut bytes);
        self.stream.write_all(&bytes).await?;
        self.stream.flush().await
    }

    pub(super) async fn hear(&mut self) -> io::Result<Frame> {
        let length = self.stream.read_u32().await?;
        if length as usize > FRAME_BYTES {
            return Err(io::Error::other("its first frame is too long"));
        }
        let mut bytes = BytesMut::from(&length.to_be_bytes()[..]);
        bytes.resize(bytes.len() + length as usize, 0);
        self.stream.read_exact(&mut bytes[size_of::<u32>()..]).await?;
        Frame::read_from(&mut bytes).map_err(io::Error::other)?.ok_or_else(|| io::ErrorKind::UnexpectedEof.into())
    }
}
