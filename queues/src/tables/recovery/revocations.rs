//! This server's record of *revocations*, which are the access and the records that its operator has
//! taken away, and the encrypted pages of their own records that its peers have deposited here.
//!
//! A revocation that this server had lost, and that a peer has given back, is *returned*. It is
//! stored by itself until the settings or the stream are in line with it.

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tidepost_wire::{
    Access, Deposit, DepositTag, Grantee, RevocationPage, ServerName, StreamRef, TrimmedPart,
    encode,
};

use crate::base::error::Result;
use crate::base::table::{Key, Table};
use crate::engine::handle::RecoveryTables;
use crate::engine::rows::Rows;

/// A grantee's access when the record was last brought up to date. Its two numbers are on the scale
/// of the record's entries, and only an entry with a higher number can take the access away.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct KnownAccess {
    pub grantee: Grantee,
    pub access: Access,
    /// When the operator added the grantee, or last gave it a new credential.
    pub admitted: u64,
    /// When the operator last changed its grants.
    pub granted: u64,
}

impl KnownAccess {
    /// When the operator last changed anything of the grantee's.
    pub fn last_changed(&self) -> u64 {
        self.admitted.max(self.granted)
    }
}

/// A limit on a grantee's access that the settings may still exceed.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct ReturnedAccess {
    pub grantee: Grantee,
    /// The most that the grantee may do, or `None` if it has been removed.
    pub left: Option<Access>,
    /// The credentials that are to be replaced by the one in `left`.
    pub replaced: Vec<Bytes>,
}

fn page_key(page: u8) -> Key<RevocationPage> {
    Key::new(Table::Revocations).bytes(&[page])
}

fn known_access() -> Key<KnownAccess> {
    Key::new(Table::KnownAccess)
}

fn returned_access() -> Key<ReturnedAccess> {
    Key::new(Table::ReturnedAccess)
}

fn returned_trims() -> Key<TrimmedPart> {
    Key::new(Table::ReturnedTrims)
}

fn deposits_of(peer: &ServerName) -> Key<(u8, Deposit)> {
    Key::new(Table::Deposits).server(peer)
}

impl Rows {
    pub fn revocation_page(&self, page: u8) -> Result<RevocationPage> {
        Ok(self.get(page_key(page))?.unwrap_or_default())
    }

    pub fn all_known_access(&self) -> Result<Vec<KnownAccess>> {
        self.scan(known_access().all(), usize::MAX)
    }

    pub fn known_access(&self, grantee: &Grantee) -> Result<Option<KnownAccess>> {
        self.get(known_access().bytes(&encode(grantee)))
    }

    pub fn returned_access(&self) -> Result<Vec<ReturnedAccess>> {
        self.scan(returned_access().all(), usize::MAX)
    }

    /// The first `limit` returned trims of streams after `after`.
    pub fn returned_trims(
        &self,
        after: Option<&StreamRef>,
        limit: usize,
    ) -> Result<Vec<TrimmedPart>> {
        let start =
            after.map_or(returned_trims(), |after| returned_trims().stream(after).successor());
        self.scan(start..returned_trims().end(), limit)
    }

    /// The page of `peer`'s record that is kept here. It is empty if there is none.
    pub fn deposit(&self, peer: &ServerName, page: u8) -> Result<Deposit> {
        Ok(self.get(deposits_of(peer).bytes(&[page]))?.unwrap_or_default().1)
    }

    /// The pages of `peer`'s record that are kept here.
    pub fn deposit_tags(&self, peer: &ServerName) -> Result<Vec<(u8, DepositTag)>> {
        let deposits = self.scan(deposits_of(peer).all(), usize::MAX)?;
        Ok(deposits.iter().map(|(page, deposit)| (*page, deposit.tag())).collect())
    }
}

impl RecoveryTables<'_> {
    pub fn set_revocation_page(&mut self, number: u8, page: &RevocationPage) {
        self.put(page_key(number), page);
    }

    pub fn set_known_access(&mut self, known: &KnownAccess) {
        self.put(known_access().bytes(&encode(&known.grantee)), known);
    }

    pub fn clear_known_access(&mut self, grantee: &Grantee) {
        self.delete(known_access().bytes(&encode(grantee)));
    }

    pub fn set_returned_access(&mut self, returned: &ReturnedAccess) {
        self.put(returned_access().bytes(&encode(&returned.grantee)), returned);
    }

    pub fn clear_returned_access(&mut self, grantee: &Grantee) {
        self.delete(returned_access().bytes(&encode(grantee)));
    }

    pub fn set_returned_trim(&mut self, part: &TrimmedPart) {
        self.put(returned_trims().stream(&part.stream), part);
    }

    pub fn clear_returned_trim(&mut self, stream: &StreamRef) {
        self.delete(returned_trims().stream(stream));
    }

    /// Keeps a page of `peer`'s record. An empty deposit removes the page.
    pub fn set_deposit(&mut self, peer: &ServerName, page: u8, deposit: Deposit) {
        let key = deposits_of(peer).bytes(&[page]);
        if deposit.0.is_empty() { self.delete(key) } else { self.put(key, &(page, deposit)) }
    }
}
