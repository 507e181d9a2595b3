//! *Receipts*, which record what became of each write: whether it still waits, committed or was
//! rejected. Both the server where it was submitted and the server that orders its stream keep one,
//! so that a client can ask later and a resend gets the same answer.
//!
//! - `batches` keeps recent receipts as database rows, one for each batch of writes.
//! - `retire` moves old ones into append-only files, where they can still be looked up.
//!
//! A receipt that still waits for its outcome is never moved. These tables are written through
//! `ReceiptTables`, in the store's open transaction.

pub(crate) mod batches;
pub(crate) mod retire;
