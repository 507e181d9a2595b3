//! A JetStream client over the official NATS client, with three ways to publish in bulk: an ack for
//! each message, atomic batches, and fast ingest. `nats.rs` uses it to write records and to call
//! the JetStream API. A refused publish panics, so no figure counts a record that was not
//! acknowledged.

use async_nats::{Client, ConnectOptions, HeaderMap, Message, Subscriber};
use bytes::Bytes;
use futures_util::StreamExt;
use serde_json::Value;

use super::{Publishing, in_time};
use crate::base::records::Records;

/// The NATS subject on which records are published.
pub(super) const SUBJECT: &str = "bench";
/// The most messages that may be unacknowledged.
const WINDOW: usize = 4000;
/// The most messages that a server takes in an atomic batch. Fast ingest asks for an ack as often.
const BATCH: usize = 1000;

/// One connection to a NATS server.
pub(super) struct JetStream(Client);

/// Parses a JetStream reply, and turns an error or a reported gap into `Err`.
fn answer(message: &Message) -> Result<Value, String> {
    let answer: Value =
        serde_json::from_slice(&message.payload).map_err(|_| format!("{message:?}"))?;
    if answer["error"].is_null() && answer["type"] != "gap" {
        Ok(answer)
    } else {
        Err(answer.to_string())
    }
}

/// Checks only the start of an ack, since the client shares its cores with the servers.
fn check_ack(ack: &Message) {
    assert!(ack.payload.starts_with(br#"{"stream""#), "a publish was refused: {ack:?}");
}

/// Waits for the next reply on a subscription.
async fn next(acks: &mut Subscriber) -> Message {
    in_time("an ack", acks.next()).await.unwrap()
}

impl JetStream {
    pub(super) async fn connect(port: u16) -> Self {
        let options = ConnectOptions::new()
            .request_timeout(None)
            .max_reconnects(1)
            .ignore_discovered_servers();
        Self(options.connect(format!("127.0.0.1:{port}")).await.unwrap())
    }

    /// Calls the JetStream API.
    pub(super) async fn ask(&self, subject: &str, request: Value) -> Result<Value, String> {
        let reply =
            in_time(subject, self.0.request(subject.to_owned(), request.to_string().into())).await;
        answer(&reply.map_err(|error| error.to_string())?)
    }

    /// Subscribes to a new reply subject, and gives its name and the subscription.
    pub(super) async fn inbox(&self) -> (String, Subscriber) {
        let inbox = self.0.new_inbox();
        (inbox.clone(), self.0.subscribe(inbox).await.unwrap())
    }

    /// Publishes a message whose reply is to go to `reply_to`, and does not wait for that.
    pub(super) async fn send(&self, subject: &str, reply_to: &str, payload: Bytes) {
        self.0.publish_with_reply(subject.to_owned(), reply_to.to_owned(), payload).await.unwrap();
    }

    /// Publishes one record, and waits for its ack.
    pub(super) async fn publish(&self, record: Bytes) {
        check_ack(&self.0.request(SUBJECT, record).await.unwrap());
    }

    /// Publishes the records in order, and returns once all are acknowledged. For the two batched
    /// ways, the stream must have been created to allow them.
    pub(super) async fn publish_all(&self, records: &Records, way: Publishing) {
        match way {
            Publishing::Pipelined => self.pipelined(records).await,
            Publishing::Atomic => self.atomic(records).await,
            Publishing::FastIngest => self.fast_ingest(records).await,
        }
    }

    /// Publishes with an ack for each message, and up to [`WINDOW`] outstanding.
    async fn pipelined(&self, records: &Records) {
        let (inbox, mut acks) = self.inbox().await;
        for number in 0..records.count() + WINDOW {
            if number >= WINDOW {
                check_ack(&next(&mut acks).await);
            }
            if number < records.count() {
                self.send(SUBJECT, &inbox, records.get(number)).await;
            }
        }
    }

    /// Publishes in atomic batches. Only the last message of a batch is acknowledged.
    async fn atomic(&self, records: &Records) {
        let (inbox, mut acks) = self.inbox().await;
        let mut unacked = 0;
        for (number, record) in records.iter().enumerate() {
            let mut headers = HeaderMap::new();
            headers.insert("Nats-Batch-Id", (number / BATCH).to_string());
            headers.insert("Nats-Batch-Sequence", (number % BATCH + 1).to_string());
            let is_last = number + 1 == records.count();
            if !is_last && !(number + 1).is_multiple_of(BATCH) {
                self.0.publish_with_headers(SUBJECT, headers, record).await.unwrap();
                continue;
            }
            headers.insert("Nats-Batch-Commit", "1");
            self.0
                .publish_with_reply_and_headers(SUBJECT, inbox.clone(), headers, record)
                .await
                .unwrap();
            unacked += 1;
            // The last batch waits for every ack, and any other only until the window has room.
            while unacked >= if is_last { 1 } else { WINDOW / BATCH } {
                check_ack(&next(&mut acks).await);
                unacked -= 1;
            }
        }
    }

    /// Publishes one long batch. Each message's reply subject gives its sequence number, and the
    /// server sets the pace by its acks.
    async fn fast_ingest(&self, records: &Records) {
        let inbox = self.0.new_inbox();
        let mut acks = self.0.subscribe(format!("{inbox}.>")).await.unwrap();
        // Only the first message may go before the server's first ack, which sets the pace.
        let mut may_send_through = 1;
        for (place, record) in (1..).zip(records.iter()) {
            while place > may_send_through {
                let ack = answer(&next(&mut acks).await).unwrap();
                let number = |name| ack[name].as_u64().unwrap() as usize;
                may_send_through = number("seq") + number("msgs") * (WINDOW / BATCH);
            }
            // The reply subject also gives the operation: 0 starts the batch, 1 appends and 2
            // commits.
            let step = if place == records.count() { 2 } else { u8::from(place > 1) };
            self.send(SUBJECT, &format!("{inbox}.{BATCH}.fail.{place}.{step}.$FI"), record).await;
        }
        // Acks for flow control may still come. Only the final ack names the stream.
        while answer(&next(&mut acks).await).unwrap()["stream"].is_null() {}
    }
}
