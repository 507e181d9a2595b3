//! The formats of a cluster, which is one logical server on several machines, its members. One
//! member, the coordinator, serves requests, and replicates its journal (a log of storage
//! transactions) to the others.
//!
//! - `member` has the frames between the coordinator and the other members.
//! - `epoch_index` has the ids of journal entries, and finds where two journals diverge.
//! - `role` has the records of the external log through which the coordinator is elected.
//!
//! Members of different releases read each other's frames and records, so a released format never
//! changes. The folder does no I/O and makes no decision on elections. It imports only from `base`.

pub(crate) mod epoch_index;
pub(crate) mod member;
pub(crate) mod role;
