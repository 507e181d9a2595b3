//! Receipts, which record the outcome of every delta (write) at both its origin and its host.
//! `batches` keeps recent ones as rows, and `retire` moves old ones into segment files. These
//! tables are written through `ReceiptTables`.

pub(crate) mod batches;
pub(crate) mod retire;
