//! What Tidepost servers say to each other, and its bytes.
//!
//! Nothing here reads a clock, a file or a socket. Every decoder takes bytes from a stranger: it
//! checks its limits before it spends memory, and answers bad input with an error, never a panic.

mod applied;
mod batch;
mod bulletin;
mod bundle;
mod codec;
mod condition;
mod delta;
mod frame;
mod grant;
mod hash;
mod id;
mod invite;
mod item;
mod key;
pub mod limits;
mod lineage;
mod member;
mod merkle;
mod message;
mod name;
mod outcome;
mod outline;
mod question;
mod records;
mod role;
mod run;
mod stream;
mod stretches;
mod tidings;
mod word;

pub use applied::{AppliedRun, Placement, Start};
pub use batch::{Authorship, Batch, BatchHeader};
pub use bulletin::{Beat, Body, Bulletin, Card, Era, MarkPage, Serial, Standing, StreamId, Taken, Terms, Topic};
pub use bundle::{BundleError, BundleHead, BundleSplitter, Label, Part, SealedPart};
pub use codec::{Malformed, decode, encode};
pub use condition::{Condition, IdempotencyKey, Producer};
pub use delta::{Change, ContentType, Delta};
pub use frame::{Ack, Cursor, Frame, Goodbye, Hello, JOIN_PROTOCOL, LaneOffer, PROTOCOL, Partial, Reach};
pub use grant::{Grants, Pattern};
pub use hash::Hash;
pub use id::{DeltaId, LaneId, Position, Timestamp};
pub use invite::{Invite, InviteError, JoinRequest, Joining};
pub use item::{Cargo, CarriedRun, Item, Parcel, Route, Skip, Subject, Verdict, Waybill};
pub use key::{BadSignature, KeyError, PublicKey, SecretKey, Signature};
pub use lineage::{Descent, Lineage};
pub use member::{Entries, Holdings, MEMBER_PROTOCOL, MemberFrame, MemberInvite};
pub use message::Message;
pub use name::{ApplyName, NameError, ServerName, StreamName, StreamRef};
pub use outcome::{Outcome, Outcomes, Rejection, RunOutcomes, SealedOutcomes};
pub use outline::{Outline, Stamp};
pub use question::{Answer, KeptLane, NoticedRun, Question, StreamRuns};
pub use records::{Framing, Records, RecordsError};
pub use role::{Charter, DiskId, Lease, MemberName, RoleChange, RoleName, RolePage, RoleRecord, RosterEntry, Tenure};
pub use run::{Run, Slot};
pub use stream::{Expiry, Incarnation, Life, Mark, Place, StreamState, Tail};
pub use stretches::Stretches;
pub use tidings::{Holding, Summary, Tidings};
pub use word::{HostWord, Statement, WordChecker};
