//! Accepting writes from applications, and telling how far each has come.

mod receipts;
mod submit;

pub use self::receipts::read_receipt;
pub(crate) use self::submit::Group;
