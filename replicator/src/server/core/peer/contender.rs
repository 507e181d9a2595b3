//! Deciding whether a second connection from a peer comes from a twin.
//!
//! Twins are two running copies of one server's directory, with one name and one key. A second
//! connection usually means that the first is dead, so it must be able to replace the first, but
//! twins would then displace each other for ever. So a connection from another instance (process)
//! waits as a *contender* while a probe is sent to the instance that has the first connection, the
//! *link*. An answer proves that both run.
//!
//! This file only gives the verdict, and `handshake` sends the frames and acts on it. An
//! *introduction* is the frame that names an instance, and a *hello* is the one after it, which
//! starts the traffic.

use std::time::Duration;

use tidepost_wire::{Capabilities, Hello, Instance, Introduction, Twin, Twins};

use super::twins::{DIAL_MARGIN, KnownTwins};
use crate::server::core::base::{Connected, ConnectionId};

/// A probed link counts as dead once it has been silent for this long plus two ack delays.
const PROBE_TIME: Duration = Duration::from_secs(2);

/// A new connection that has been sent our introduction, and no hello yet.
pub(super) struct Contender {
    pub(super) new: Connected,
    /// The other end's introduction, once it has come.
    pub(super) introduction: Option<Introduction>,
    /// The other end's hello, which is kept unread in case the contender is adopted.
    pub(super) hello: Option<Box<Hello>>,
    began: Duration,
    probe: Probe,
}

/// The question to the linked instance of whether it still runs.
#[derive(Clone, Copy)]
enum Probe {
    Unsent,
    SentAt(Duration),
    Answered,
}

/// What the verdict needs to know of the connection that a contender would replace.
pub(super) struct Incumbent<'a> {
    pub(super) id: ConnectionId,
    pub(super) address: &'a str,
    pub(super) introduction: Option<Introduction>,
    pub(super) heard_at: Duration,
    /// How long its acks take. It is zero before the first, and `None` during the handshake.
    pub(super) ack_delay: Option<Duration>,
    /// How long the peer's settings allow for a handshake.
    pub(super) handshake_time: Duration,
}

/// What is to be done about a contender now.
#[derive(Debug, PartialEq)]
pub(super) enum TwinVerdict {
    Wait,
    /// Ask on `link` for a sign of life. The probe names the contender's `instance`.
    SendProbe {
        link: ConnectionId,
        instance: Instance,
    },
    /// Close the contender, which has not introduced itself in time.
    Drop,
    /// Let the contender replace the link.
    Adopt,
    /// Refuse the contender as a twin, and send both copies this report.
    Refuse(Twins),
}

impl Contender {
    pub(super) fn new(now: Duration, new: Connected) -> Self {
        Self { new, introduction: None, hello: None, began: now, probe: Probe::Unsent }
    }

    pub(super) fn id(&self) -> ConnectionId {
        self.new.connection
    }

    pub(super) fn probe_sent(&mut self, now: Duration) {
        assert!(matches!(self.probe, Probe::Unsent), "one probe is sent for each contender");
        self.probe = Probe::SentAt(now);
    }

    /// Takes the linked instance's answer to a probe. One about an earlier contender is ignored.
    pub(super) fn probe_answered(&mut self, instance_id: u64) {
        if self.introduction.is_some_and(|theirs| theirs.instance.id == instance_id) {
            self.probe = Probe::Answered;
        }
    }

    /// When the wait for the introduction or for the probe's answer ends, on the monotonic clock.
    /// It is zero if there is nothing to wait for.
    pub(super) fn due(&self, link: Option<&Incumbent>) -> Duration {
        let Some(link) = link else { return Duration::ZERO };
        match (self.probe, link.ack_delay) {
            (Probe::Unsent, _) => self.began + link.handshake_time,
            // The answer may be queued behind data, so anything heard on the link renews the wait.
            (Probe::SentAt(sent_at), Some(ack_delay)) => {
                sent_at.max(link.heard_at) + PROBE_TIME + 2 * ack_delay
            }
            (Probe::SentAt(_), None) | (Probe::Answered, _) => Duration::ZERO,
        }
    }

    pub(super) fn verdict(
        &self,
        now: Duration,
        link: Option<&Incumbent>,
        known: &KnownTwins,
    ) -> TwinVerdict {
        let Some(link @ Incumbent { introduction: Some(linked), .. }) = link else {
            return TwinVerdict::Adopt;
        };
        let is_overdue = self.due(Some(link)) <= now;
        let Some(theirs) = self.introduction else {
            return if is_overdue { TwinVerdict::Drop } else { TwinVerdict::Wait };
        };
        // Two coordinators of one cluster are told apart by their epochs, when the hello comes.
        let is_rival = theirs.instance != linked.instance && theirs.epoch == linked.epoch;
        if !is_rival || !theirs.capabilities.contains(Capabilities::TWINS) {
            return TwinVerdict::Adopt;
        }
        // A known twin must not take the link just because the other copy is slow to answer once.
        let is_known = known.has_found(linked.instance, theirs.instance);
        match self.probe {
            Probe::Unsent if !is_known => {
                TwinVerdict::SendProbe { link: link.id, instance: theirs.instance }
            }
            Probe::SentAt(_) if is_overdue => TwinVerdict::Adopt,
            Probe::SentAt(_) => TwinVerdict::Wait,
            Probe::Unsent | Probe::Answered => TwinVerdict::Refuse(Twins {
                linked: Twin { instance: linked.instance, address: link.address.to_owned() },
                refused: Twin { instance: theirs.instance, address: self.new.address.clone() },
                valid_for_ms: theirs.redial_max_ms.saturating_add(DIAL_MARGIN.as_millis() as u64),
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use tidepost_wire::Timestamp;

    use super::*;
    use crate::server::core::base::testing::key_of;

    const SECOND: Duration = Duration::from_secs(1);

    fn introduction(id: u64) -> Introduction {
        let instance = Instance { id, started_at: Timestamp(0) };
        Introduction { capabilities: Capabilities::TWINS, instance, epoch: 0, redial_max_ms: 1000 }
    }

    /// A link to instance 1.
    fn link() -> Incumbent<'static> {
        Incumbent {
            id: ConnectionId(1),
            address: "first",
            introduction: Some(introduction(1)),
            heard_at: Duration::ZERO,
            ack_delay: Some(SECOND),
            handshake_time: 10 * SECOND,
        }
    }

    fn contender(introduction: Option<Introduction>) -> Contender {
        let key = key_of("north").public();
        let new = Connected {
            connection: ConnectionId(2),
            key,
            address: "second".into(),
            dialled: None,
            offer: None,
        };
        Contender { introduction, ..Contender::new(Duration::ZERO, new) }
    }

    fn verdict_at(now: Duration, contender: &Contender) -> TwinVerdict {
        contender.verdict(now, Some(&link()), &KnownTwins::default())
    }

    #[test]
    fn an_answered_probe_proves_a_twin_which_is_then_refused_without_another() {
        let mut first = contender(Some(introduction(2)));
        let probe = TwinVerdict::SendProbe { link: link().id, instance: introduction(2).instance };
        assert_eq!(verdict_at(Duration::ZERO, &first), probe);
        first.probe_sent(Duration::ZERO);
        first.probe_answered(3);
        assert_eq!(
            verdict_at(SECOND, &first),
            TwinVerdict::Wait,
            "that answer was about another instance"
        );
        first.probe_answered(2);
        let TwinVerdict::Refuse(twins) = verdict_at(SECOND, &first) else {
            panic!("the twin was not refused")
        };
        assert_eq!(
            (&*twins.linked.address, &*twins.refused.address, twins.valid_for_ms),
            ("first", "second", 6000)
        );

        let mut known = KnownTwins::default();
        known.found(SECOND, twins.clone());
        let again = contender(Some(introduction(2)));
        assert_eq!(again.verdict(SECOND, Some(&link()), &known), TwinVerdict::Refuse(twins));
    }

    #[test]
    fn a_probed_link_is_replaced_only_once_it_has_been_silent() {
        let mut restarted = contender(Some(introduction(2)));
        restarted.probe_sent(SECOND);
        assert_eq!(verdict_at(4 * SECOND, &restarted), TwinVerdict::Wait);
        assert_eq!(verdict_at(5 * SECOND, &restarted), TwinVerdict::Adopt);
        let busy = Incumbent { heard_at: 2 * SECOND, ..link() };
        assert_eq!(
            restarted.verdict(5 * SECOND, Some(&busy), &KnownTwins::default()),
            TwinVerdict::Wait
        );
    }

    #[test]
    fn a_connection_that_cannot_be_from_a_twin_is_adopted_at_once() {
        let other_epoch = Introduction { epoch: 1, ..introduction(2) };
        let older_release =
            Introduction { capabilities: Capabilities::default(), ..introduction(2) };
        for theirs in [introduction(1), other_epoch, older_release] {
            assert_eq!(verdict_at(Duration::ZERO, &contender(Some(theirs))), TwinVerdict::Adopt);
        }
        assert_eq!(
            contender(None).verdict(Duration::ZERO, None, &KnownTwins::default()),
            TwinVerdict::Adopt
        );
    }

    #[test]
    fn a_contender_that_never_introduces_itself_is_dropped() {
        assert_eq!(verdict_at(9 * SECOND, &contender(None)), TwinVerdict::Wait);
        assert_eq!(verdict_at(10 * SECOND, &contender(None)), TwinVerdict::Drop);
    }
}
