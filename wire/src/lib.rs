//! What Tidepost servers say to each other, and its bytes.
//!
//! Nothing here reads a clock, a file or a socket. Every decoder takes bytes from a stranger: it
//! checks its limits before it spends memory, and answers bad input with an error, never a panic.

mod applied;
mod batch;
mod codec;
mod condition;
mod delta;
mod frame;
mod grant;
mod hash;
mod id;
mod key;
pub mod limits;
mod merkle;
mod message;
mod name;
mod outcome;
mod question;
mod records;
mod run;
mod stream;
mod word;

pub use applied::{AppliedRun, Placement, Start};
pub use batch::{Authorship, Batch, BatchHeader};
pub use codec::{Malformed, decode, encode};
pub use condition::{Condition, IdempotencyKey, Producer};
pub use delta::{Change, ContentType, Delta};
pub use frame::{Ack, Cursor, Frame, Goodbye, Hello, LaneOffer, PROTOCOL, Partial, Reach};
pub use grant::{Grants, Pattern};
pub use hash::Hash;
pub use id::{DeltaId, LaneId, Position, Timestamp};
pub use key::{BadSignature, KeyError, PublicKey, SecretKey, Signature};
pub use message::Message;
pub use name::{ApplyName, NameError, ServerName, StreamName, StreamRef};
pub use outcome::{Outcome, Outcomes, Rejection, RunOutcomes, SealedOutcomes};
pub use question::{Answer, KeptLane, NoticedRun, Question, StreamRuns};
pub use records::{Framing, Records, RecordsError};
pub use run::{Run, Slot};
pub use stream::{Expiry, Incarnation, Life, Mark, Place, StreamState, Tail};
pub use word::{HostWord, Statement, WordChecker};
