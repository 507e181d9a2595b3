//! The queue of actions that a cluster member's state machine asks for, such as sending a frame or
//! syncing its journal, and the reason for which the member has ended.
//!
//! The state machine does no I/O, so this is its only output. Every part of it adds to the queue.
//! Only the *driver*, which is the runtime or the simulator, takes from the queue, and it must
//! perform the actions in order.

use std::collections::VecDeque;

use tidepost_wire::MemberFrame;

use super::io::{Action, EndReason};
use crate::api::ClusterEvent;
use crate::server::core::ConnectionId;

/// What the member has decided and the driver has yet to act on.
#[derive(Default)]
pub(crate) struct Effects {
    actions: VecDeque<Action>,
    /// Once set, this never changes.
    end_reason: Option<EndReason>,
}

impl Effects {
    pub(crate) fn push(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub(crate) fn send(&mut self, connection: ConnectionId, frame: MemberFrame) {
        self.push(Action::Send(connection, frame));
    }

    pub(crate) fn close(&mut self, connection: ConnectionId) {
        self.push(Action::Close(connection));
    }

    pub(crate) fn report(&mut self, event: ClusterEvent) {
        self.push(Action::Report(event));
    }

    /// Ends the member. If it is ended more than once, the first reason stands.
    pub(crate) fn end(&mut self, reason: EndReason) {
        self.end_reason.get_or_insert(reason);
    }

    pub(crate) fn end_reason(&self) -> Option<&EndReason> {
        self.end_reason.as_ref()
    }

    pub(crate) fn next_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }
}
