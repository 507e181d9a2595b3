//! The routes for applications.

pub(crate) mod feed;
pub(crate) mod keyed_write;
pub(crate) mod read;
pub(crate) mod reader;
pub(crate) mod receipts;
pub(crate) mod records;
pub(crate) mod roles;
pub(crate) mod sse;
pub(crate) mod write;
pub(crate) mod write_answer;
