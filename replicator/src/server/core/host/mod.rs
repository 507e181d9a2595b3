//! The server as a host: steps 2, 3, 4 and 7.

mod admit;
mod append_rules;
mod applied;
mod apply_hook;
mod catch_up;
mod damage;
mod deadlines;
mod fifo;
mod history_sender;
mod lag;
mod outcome_sender;
mod replay_filter;
mod rotation;
mod round;
mod view;

pub(crate) use self::admit::{BatchSource, accept_lane_offers, admit, lane_mark};
pub(crate) use self::append_rules::record_conditions;
pub(crate) use self::catch_up::MarksPage;
pub(crate) use self::deadlines::{deadline_from_now, note_read, note_use, users_of};
pub(crate) use self::fifo::HostFifo;
pub(crate) use self::history_sender::HistorySender;
pub(crate) use self::lag::Lag;
pub(crate) use self::outcome_sender::OutcomeSender;
