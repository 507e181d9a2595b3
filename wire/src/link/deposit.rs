//! A *deposit*: one page of a server's record of revocations, encrypted for its peers to keep.
//!
//! The cipher is XChaCha20-Poly1305, with a key that is derived from the server's own, which every
//! backup holds. The nonce is a keyed hash of the page. So equal pages give equal bytes, by whose
//! first few the server recognises what a peer has, and different pages never share a nonce.

use bytes::Bytes;
use chacha20poly1305::aead::Aead;
use chacha20poly1305::{KeyInit, XChaCha20Poly1305, XNonce};
use serde::{Deserialize, Serialize};

use crate::base::codec::{decode, encode};
use crate::base::key::SecretKey;
use crate::data::revocation::RevocationPage;

const NONCE_BYTES: usize = 24;

/// The nonce and then the encrypted page. It is empty for a page with no entries.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deposit(pub Bytes);

/// The first bytes of a [`Deposit`], which tell it from any other. They are zero for an empty one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DepositTag(pub [u8; 8]);

fn cipher(key: &SecretKey) -> XChaCha20Poly1305 {
    XChaCha20Poly1305::new(&key.derive("tidepost deposit key").into())
}

impl Deposit {
    /// Encrypts a page of the record of the server whose key this is.
    pub fn new(page: &RevocationPage, key: &SecretKey) -> Self {
        if page.entries().is_empty() {
            return Self::default();
        }
        let plain = encode(page);
        let hash = blake3::keyed_hash(&key.derive("tidepost deposit nonce"), &plain);
        let nonce = XNonce::from_fn(|at| hash.as_bytes()[at]);
        let encrypted = cipher(key).encrypt(&nonce, &plain[..]).expect("a page is not too long");
        Self([&nonce[..], &encrypted].concat().into())
    }

    /// The page, unless the deposit is empty, was made with another key, or has been altered.
    pub fn open(&self, key: &SecretKey) -> Option<RevocationPage> {
        let (nonce, encrypted) = self.0.split_first_chunk::<NONCE_BYTES>()?;
        decode(&cipher(key).decrypt(&XNonce::from(*nonce), encrypted).ok()?).ok()
    }

    pub fn tag(&self) -> DepositTag {
        DepositTag(self.0.first_chunk().copied().unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::id::Timestamp;
    use crate::data::revocation::{Grantee, Revoked};

    #[test]
    fn only_its_own_key_opens_a_deposit_and_only_if_no_byte_has_changed() {
        let key = SecretKey::from_seed([1; 32]);
        let grantee = Grantee::Token("billing".into());
        let mut page = RevocationPage::default();
        page.record(Revoked::Access { grantee, left: None }, Timestamp(5));
        let deposit = Deposit::new(&page, &key);
        assert_eq!(deposit.open(&key), Some(page));
        assert!(!deposit.0.windows(7).any(|bytes| bytes == b"billing"));
        assert_eq!(deposit.open(&SecretKey::from_seed([2; 32])), None);
        for at in 0..deposit.0.len() {
            let mut altered = deposit.0.to_vec();
            altered[at] ^= 1;
            assert_eq!(Deposit(altered.into()).open(&key), None);
            assert_eq!(Deposit(deposit.0.slice(..at)).open(&key), None);
        }
    }
}
