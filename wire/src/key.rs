//! A server's ed25519 keys, and the forms in which people and TLS handle them.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use data_encoding::{BASE32_NOPAD, BASE64};
use ed25519_dalek::pkcs8::spki::der::pem::LineEnding;
use ed25519_dalek::pkcs8::{DecodePrivateKey, DecodePublicKey, EncodePrivateKey, EncodePublicKey, KeypairBytes};
use ed25519_dalek::{Signer, SigningKey, VerifyingKey};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::hash::Fields;
use crate::{Hash, Lineage, ServerName, decode, encode};

const WORD_PREFIX: &str = "tp1";
const CHECK_BYTES: usize = 3;
/// The second block of a key file. It is there so that a rotation is one write, and outlives a loss of the data.
const LINEAGE_BEGIN: &str = "-----BEGIN TIDEPOST LINEAGE-----";
const LINEAGE_END: &str = "-----END TIDEPOST LINEAGE-----";

/// Text that is not a usable key.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum KeyError {
    #[error("this is not a Tidepost public key: give the one word that `tidepost id` prints on that server")]
    NotAKey,
    #[error("this public key was cut or mistyped: copy it again from `tidepost id` on that server")]
    Mistyped,
    #[error("this public key is weak, so anyone could sign for it: make a new one with `tidepost init`")]
    Weak,
    #[error("this is not an ed25519 private key in PKCS#8 PEM form")]
    NotPem,
    #[error("the block of former keys after this private key was cut or altered: put the file back from a backup")]
    BadLineage,
}

/// A signature that its supposed signer did not make over these bytes.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("a signature does not match")]
pub struct BadSignature;

/// An ed25519 signature.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature([u8; 32], [u8; 32]);

/// The key by which peers know a server. Its text is one word with a checksum.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PublicKey(VerifyingKey);

impl PublicKey {
    fn checked(key: VerifyingKey) -> Result<Self, KeyError> {
        if key.is_weak() { Err(KeyError::Weak) } else { Ok(Self(key)) }
    }

    /// Reads the DER `SubjectPublicKeyInfo` that TLS carries.
    pub fn from_spki(der: &[u8]) -> Result<Self, KeyError> {
        Self::checked(VerifyingKey::from_public_key_der(der).map_err(|_| KeyError::NotAKey)?)
    }

    pub fn to_spki(&self) -> Vec<u8> {
        self.0.to_public_key_der().expect("an ed25519 key has a DER form").into_vec()
    }

    pub(crate) fn as_bytes(&self) -> &[u8; 32] {
        self.0.as_bytes()
    }

    /// Stands for the key in a row that only has to notice a change.
    pub fn fingerprint(&self) -> u128 {
        u128::from_be_bytes(Hash::of(self.as_bytes()).start())
    }

    pub(crate) fn verify(&self, fields: &Fields, signature: &Signature) -> Result<(), BadSignature> {
        let signature = ed25519_dalek::Signature::from_components(signature.0, signature.1);
        self.0.verify_strict(fields.as_bytes(), &signature).map_err(|_| BadSignature)
    }
}

impl Serialize for PublicKey {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.as_bytes().serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for PublicKey {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let key = VerifyingKey::from_bytes(&Deserialize::deserialize(deserializer)?).map_err(|_| KeyError::NotAKey);
        key.and_then(Self::checked).map_err(serde::de::Error::custom)
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = self.0.as_bytes();
        let checked = [key, &Hash::of(key).0[..CHECK_BYTES]].concat();
        write!(f, "{WORD_PREFIX}{}", BASE32_NOPAD.encode(&checked).to_ascii_lowercase())
    }
}

impl fmt::Debug for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for PublicKey {
    type Err = KeyError;

    fn from_str(text: &str) -> Result<Self, KeyError> {
        let word = text.trim().to_ascii_lowercase();
        let digits = word.strip_prefix(WORD_PREFIX).ok_or(KeyError::NotAKey)?.to_ascii_uppercase();
        let bytes = BASE32_NOPAD.decode(digits.as_bytes()).map_err(|_| KeyError::Mistyped)?;
        match bytes.split_first_chunk::<32>() {
            Some((key, check)) if *check == Hash::of(key).0[..CHECK_BYTES] => {
                Self::checked(VerifyingKey::from_bytes(key).map_err(|_| KeyError::Mistyped)?)
            }
            _ => Err(KeyError::Mistyped),
        }
    }
}

/// The key with which a server signs, and the rotations that led to it.
#[derive(Clone)]
pub struct SecretKey {
    key: SigningKey,
    lineage: Lineage,
    signatures: Arc<AtomicU64>,
}

impl SecretKey {
    fn new(key: SigningKey) -> Self {
        Self { key, lineage: Lineage::default(), signatures: Arc::default() }
    }

    /// The key for 32 secret, random bytes.
    pub fn from_seed(seed: [u8; 32]) -> Self {
        Self::new(SigningKey::from_bytes(&seed))
    }

    /// The key that succeeds this one at the server `name`. The seed is secret and random.
    pub fn rotated(&self, name: &ServerName, seed: [u8; 32]) -> Self {
        let (new, mut lineage) = (Self::from_seed(seed), self.lineage.clone());
        lineage.extend(name, (self.public(), Some(self)), &new);
        Self { lineage, signatures: self.signatures.clone(), ..new }
    }

    pub fn lineage(&self) -> &Lineage {
        &self.lineage
    }

    /// The same, in which this key alone names those of the `former` ones, newest first, that did not lead to it.
    pub fn lineage_from(&self, name: &ServerName, former: &[PublicKey]) -> Lineage {
        let mut lost = Lineage::default();
        for old in former.iter().rev().filter(|old| !self.lineage.mentions(old)) {
            lost.extend(name, (*old, None), self);
        }
        lost.merge(&self.lineage);
        lost
    }

    pub fn from_pem(pem: &str) -> Result<Self, KeyError> {
        let (key, block) = pem.split_once(LINEAGE_BEGIN).map_or((pem, None), |(key, block)| (key, Some(block)));
        let key = SigningKey::from_pkcs8_pem(key.trim()).map(Self::new).map_err(|_| KeyError::NotPem)?;
        let read = |block: &str| {
            let digits: String = block.trim_end().strip_suffix(LINEAGE_END)?.split_whitespace().collect();
            decode(&BASE64.decode(digits.as_bytes()).ok()?).ok()
        };
        Ok(Self { lineage: block.map_or(Some(Lineage::default()), read).ok_or(KeyError::BadLineage)?, ..key })
    }

    pub fn to_pem(&self) -> String {
        let key = self.pkcs8().to_pkcs8_pem(LineEnding::LF).expect("an ed25519 key has a PEM form").to_string();
        if self.lineage.steps() == 0 {
            return key;
        }
        let lines: String = encode(&self.lineage).chunks(48).map(|line| BASE64.encode(line) + "\n").collect();
        format!("{key}{LINEAGE_BEGIN}\n{lines}{LINEAGE_END}\n")
    }

    /// The PKCS#8 DER that TLS signs with.
    pub fn to_der(&self) -> Vec<u8> {
        self.pkcs8().to_pkcs8_der().expect("an ed25519 key has a DER form").as_bytes().to_vec()
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.key.verifying_key())
    }

    /// How many seals it and its clones have signed.
    pub fn signatures(&self) -> u64 {
        self.signatures.load(Ordering::Relaxed)
    }

    /// Leaves out the public half, with which OpenSSL 3.0 cannot read the file.
    fn pkcs8(&self) -> KeypairBytes {
        KeypairBytes { secret_key: self.key.to_bytes(), public_key: None }
    }

    pub(crate) fn sign(&self, fields: &Fields) -> Signature {
        self.signatures.fetch_add(1, Ordering::Relaxed);
        let signature = self.key.sign(fields.as_bytes());
        Signature(*signature.r_bytes(), *signature.s_bytes())
    }
}

impl fmt::Debug for SecretKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SecretKey of {}", self.public())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_public_key_survives_pasting_but_not_a_typo() {
        let key = SecretKey::from_seed([7; 32]).public();
        let word = key.to_string();
        assert_eq!(format!(" {}\r\n", word.to_uppercase()).parse(), Ok(key));
        assert_eq!(word[..word.len() - 1].parse::<PublicKey>(), Err(KeyError::Mistyped));
        let typo = format!("{}{}{}", &word[..9], if &word[9..10] == "a" { "b" } else { "a" }, &word[10..]);
        assert_eq!(typo.parse::<PublicKey>(), Err(KeyError::Mistyped));
    }

    #[test]
    fn a_weak_key_is_refused() {
        let mut identity = [0; 32];
        identity[0] = 1;
        let weak = PublicKey(VerifyingKey::from_bytes(&identity).unwrap());
        assert_eq!(weak.to_string().parse::<PublicKey>(), Err(KeyError::Weak));
        assert_eq!(PublicKey::from_spki(&weak.to_spki()), Err(KeyError::Weak));
    }

    #[test]
    fn the_key_file_is_the_short_pkcs8_form_with_either_line_ending() {
        let key = SecretKey::from_seed([7; 32]);
        assert_eq!(key.to_der().len(), 48);
        let read = SecretKey::from_pem(&key.to_pem().replace('\n', "\r\n")).unwrap();
        assert_eq!(read.public(), key.public());
    }
}
