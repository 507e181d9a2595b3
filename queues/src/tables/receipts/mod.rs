//! *Receipts*, which record what became of each write: whether it still waits, committed or was
//! rejected. Both the server where it was submitted and the server that orders its stream keep one,
//! so that a client can ask later and a resend gets the same answer.
//!
//! | File | Job |
//! |---|---|
//! | `batches` | Recent receipts as database rows, one for each batch of writes |
//! | `retire`, `ranges` | Moving old receipts out of the rows, and looking them up there |
//! | `fold` | Reducing old receipts to runs of numbers, which are kept for ever |
//! | `folded`, `packing`, `column` | Those runs in memory and on disk |
//! | `lanes` | The lanes that number the writes, each with its high-water mark |
//!
//! A receipt that still waits for its outcome is never moved. These tables are written through
//! `ReceiptTables`, in the store's open transaction.

pub(crate) mod batches;
mod column;
mod fold;
mod folded;
pub(crate) mod lanes;
mod packing;
pub(crate) mod ranges;
pub(crate) mod retire;
