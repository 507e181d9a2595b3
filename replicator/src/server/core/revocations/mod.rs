//! Keeping a restore from undoing *revocations*: the access and the records that an operator has
//! taken away since the backup.
//!
//! The server keeps a record of them, and has each peer with a link keep an encrypted copy. On every
//! connection it first fetches the pages that differ from its own. An entry that it lacks has been
//! lost, and is *returned*: it is put in force again.
//!
//! | File | Its job |
//! |---|---|
//! | `access` | Records changes of peers and tokens, and cuts the settings down to returned ones |
//! | `trims` | Records an operator's trims, and repeats returned ones |
//! | `record` | Encrypts the record's pages, and merges those that come back |
//! | `deposits` | Exchanges the pages of both ends on one connection |
//!
//! A returned entry only ever takes away, or replaces a credential with its successor. So a peer
//! that gives back an old page, or none, gains nothing that the backup did not give it. The folder
//! does no I/O, and imports only `base`.

mod access;
mod deposits;
mod record;
mod trims;

pub(crate) use self::access::{limit_to_returned, record_access, returned_limits};
pub(crate) use self::deposits::Deposits;
pub(crate) use self::record::{encrypt_page, encrypt_record};
pub(crate) use self::trims::{ReturnedTrims, record_trim};
