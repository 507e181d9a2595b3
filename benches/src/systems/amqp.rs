//! A client for one RabbitMQ queue over AMQP 0-9-1, which `rabbitmq.rs` uses to write and read.
//! Messages are persistent, and a write counts only once its publisher confirm has come. The client
//! connects to loopback, and panics on any error or refused message.

use std::collections::VecDeque;

use futures_util::StreamExt;
use lapin::options::{BasicAckOptions, QueueDeclareOptions};
use lapin::{
    BasicProperties, Channel, Connection, ConnectionProperties, Consumer, PublisherConfirm,
};

use super::in_time;
use crate::base::records::Records;

/// The name of the queue, which is the same on both nodes.
pub(super) const QUEUE: &str = "bench";
/// The most messages that may await their confirms, or a reader's ack.
const WINDOW: u16 = 2000;
/// A reader acknowledges this many messages at once, since each ack is a write at the broker.
const ACK_EVERY: u64 = 500;
/// AMQP's delivery mode for a message that is stored on disk.
const PERSISTENT: u8 = 2;

/// A connection to the queue on one node.
pub(super) struct Queue {
    channel: Channel,
    _connection: Connection,
}

/// Waits for a publisher confirm, and panics if the broker refused the message.
async fn confirmed(confirm: PublisherConfirm) {
    assert!(in_time("a confirm", confirm).await.unwrap().is_ack(), "a publish was refused");
}

impl Queue {
    /// Connects to the node at this port on loopback, and turns publisher confirms on.
    pub(super) async fn connect(port: u16) -> Self {
        let address = format!("amqp://127.0.0.1:{port}");
        let connection =
            Connection::connect(&address, ConnectionProperties::default()).await.unwrap();
        let channel = connection.create_channel().await.unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        Self { channel, _connection: connection }
    }

    /// Asks for the counts of messages and consumers, and changes nothing.
    pub(super) async fn look(&self) -> lapin::Queue {
        let passive = QueueDeclareOptions { passive: true, ..Default::default() };
        self.channel.queue_declare(QUEUE.into(), passive, Default::default()).await.unwrap()
    }

    /// Publishes one record, and gives its confirm without waiting for it.
    async fn send(&self, record: &[u8]) -> PublisherConfirm {
        let properties = BasicProperties::default().with_delivery_mode(PERSISTENT);
        self.channel
            .basic_publish("".into(), QUEUE.into(), Default::default(), record, properties)
            .await
            .unwrap()
    }

    /// Publishes one record, and waits for its confirm.
    pub(super) async fn publish(&self, record: &[u8]) {
        confirmed(self.send(record).await).await;
    }

    /// Publishes the records in order, with up to [`WINDOW`] unconfirmed.
    pub(super) async fn publish_all(&self, records: &Records) {
        let mut confirms = VecDeque::new();
        for record in records.iter() {
            confirms.push_back(self.send(&record).await);
            if confirms.len() == usize::from(WINDOW) {
                confirmed(confirms.pop_front().unwrap()).await;
            }
        }
        for confirm in confirms {
            confirmed(confirm).await;
        }
    }

    /// Starts a consumer, to which the broker sends up to [`WINDOW`] unacknowledged messages.
    pub(super) async fn consume(&self) -> Reader {
        self.channel.basic_qos(WINDOW, Default::default()).await.unwrap();
        Reader(
            self.channel
                .basic_consume(QUEUE.into(), "".into(), Default::default(), Default::default())
                .await
                .unwrap(),
        )
    }
}

/// A consumer of the queue.
pub(super) struct Reader(Consumer);

impl Reader {
    /// Waits for the next record. Every [`ACK_EVERY`]th one is acknowledged, with all before it.
    pub(super) async fn next(&mut self) -> Vec<u8> {
        let delivery = in_time("a record", self.0.next()).await.unwrap().unwrap();
        if delivery.delivery_tag.is_multiple_of(ACK_EVERY) {
            delivery.ack(BasicAckOptions { multiple: true }).await.unwrap();
        }
        delivery.data
    }
}
