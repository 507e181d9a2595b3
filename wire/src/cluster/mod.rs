//! The formats of a cluster, which is one logical server on several machines: the frames that
//! replicate the coordinator's journal to the other members, and the role log that elects the
//! coordinator. This folder imports only from `base`.

pub(crate) mod epoch_index;
pub(crate) mod member;
pub(crate) mod role;
