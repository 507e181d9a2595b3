//! The row in which a cluster keeps its server's configuration, key and token, so that they reach
//! every member in order with all other writes.

use bytes::Bytes;
use tidepost_wire::encode;

use super::ServerFiles;
use crate::base::disk::Disk;
use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::base::transaction::Transaction;
use crate::engine::rows::decode_row;
use crate::engine::store::Store;

fn files_key() -> Key<[Bytes; 3]> {
    Key::new(Table::SharedFiles)
}

impl Store {
    /// Stores the server's files for the other members.
    pub fn store_shared_files(&mut self, files: ServerFiles) {
        self.put(files_key(), &files.into());
    }
}

impl ServerFiles {
    /// The files as they were last [stored](Store::store_shared_files). Only data that has been a
    /// cluster's has any.
    pub fn shared_in(disk: &dyn Disk) -> Result<Option<Self>> {
        let key = files_key().into_bytes();
        let Some(value) = disk.get(&key)? else { return Ok(None) };
        Ok(Some(decode_row::<[Bytes; 3]>(&key, &value)?.into()))
    }

    /// The transaction that stores these files, for a disk that no store has open.
    pub fn to_transaction(self) -> Transaction {
        let value = encode(&<[Bytes; 3]>::from(self));
        Transaction::of_rows([(files_key().into_bytes(), Some(value))].into())
    }
}
