//! A server's ed25519 keys: signing, verifying, rotation, and their encodings for people, key files
//! and TLS.
//!
//! Peers identify a server by its public key, which they pin in their configuration. A
//! [`PublicKey`] is never weak (of small order), however it was decoded, and verification is
//! strict. A [`SecretKey`] carries its lineage, the signed chain of the keys that it replaced. The
//! caller supplies all randomness and does all file I/O.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use data_encoding::BASE64;
use ed25519_dalek::pkcs8::spki::der::pem::LineEnding;
use ed25519_dalek::pkcs8::{
    DecodePrivateKey, DecodePublicKey, EncodePrivateKey, EncodePublicKey, KeypairBytes,
};
use ed25519_dalek::{Signer, SigningKey, VerifyingKey};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::codec::{decode, encode};
use super::hash::{Fields, Hash};
use super::lineage::Lineage;
use super::name::ServerName;
use super::text_form::{TextError, TextForm};

/// The text form of a public key, which starts with `tp1`.
const KEY_TEXT: TextForm = TextForm { kind: "tp", format: 1, check_bytes: 3 };
/// The start of every PEM block that Tidepost defines. A later format uses other labels after this
/// prefix, which is how this release recognises a newer key file.
const OWN_BLOCK: &str = "-----BEGIN TIDEPOST ";
/// The first line of the PEM block that holds the lineage. The lineage is in the key file so that a
/// rotation is one write, and so that it survives a loss of the data directory.
const LINEAGE_BEGIN: &str = "-----BEGIN TIDEPOST LINEAGE-----";
/// The last line of the PEM block that holds the lineage.
const LINEAGE_END: &str = "-----END TIDEPOST LINEAGE-----";

/// Text that is not a usable key.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    #[error(
        "this is not a Tidepost public key: give the one word that `tidepost id` prints on that server"
    )]
    NotAKey,
    #[error("this public key was cut or mistyped: copy it again from `tidepost id` on that server")]
    Mistyped,
    #[error(
        "this public key is weak, so anyone could sign for it: make a new one with `tidepost init`"
    )]
    Weak,
    #[error("this is not an ed25519 private key in PKCS#8 PEM form")]
    NotPem,
    #[error(
        "the block of former keys after this private key was cut or altered: put the file back from a backup"
    )]
    BadLineage,
    #[error(
        "this public key has format {0}, and this release reads 1; run a newer release of tidepost here"
    )]
    Newer(u32),
    #[error(
        "this key file has a block that this release does not know; keep it, and run a newer release of tidepost"
    )]
    NewerFile,
}

/// A signature that its supposed signer did not make over these bytes.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("a signature does not match")]
pub struct BadSignature;

/// An ed25519 signature, as its two halves `R` and `S`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature([u8; 32], [u8; 32]);

/// The key by which peers know a server. As text it is one string with a checksum, starting with
/// `tp1`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct PublicKey(VerifyingKey);

impl PublicKey {
    /// Refuses a weak key, for which anyone could make a valid signature.
    fn checked(key: VerifyingKey) -> Result<Self, KeyError> {
        if key.is_weak() { Err(KeyError::Weak) } else { Ok(Self(key)) }
    }

    /// Reads the DER `SubjectPublicKeyInfo` that TLS carries.
    #[doc(hidden)]
    pub fn from_spki(der: &[u8]) -> Result<Self, KeyError> {
        Self::checked(VerifyingKey::from_public_key_der(der).map_err(|_| KeyError::NotAKey)?)
    }

    /// The DER `SubjectPublicKeyInfo` that TLS carries.
    #[doc(hidden)]
    pub fn to_spki(&self) -> Vec<u8> {
        self.0.to_public_key_der().expect("an ed25519 key has a DER form").into_vec()
    }

    pub(crate) fn as_bytes(&self) -> &[u8; 32] {
        self.0.as_bytes()
    }

    /// The first 128 bits of the key's hash, for a row that only has to notice a change of key.
    #[doc(hidden)]
    pub fn fingerprint(&self) -> u128 {
        u128::from_be_bytes(Hash::of(self.as_bytes()).prefix())
    }

    /// Checks that this key signed `fields`, by the strict rules that refuse malleable signatures.
    pub(crate) fn verify(
        &self,
        fields: &Fields,
        signature: &Signature,
    ) -> Result<(), BadSignature> {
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
        let key = VerifyingKey::from_bytes(&Deserialize::deserialize(deserializer)?)
            .map_err(|_| KeyError::NotAKey);
        key.and_then(Self::checked).map_err(serde::de::Error::custom)
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        KEY_TEXT.write(f, self.as_bytes())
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
        let bytes = KEY_TEXT.read(text.trim()).map_err(|error| match error {
            TextError::OtherKind => KeyError::NotAKey,
            TextError::Newer(format) => KeyError::Newer(format),
            TextError::Mistyped => KeyError::Mistyped,
        })?;
        Self::checked(VerifyingKey::try_from(&bytes[..]).map_err(|_| KeyError::Mistyped)?)
    }
}

/// The key with which a server signs, and the rotations that led to it.
#[derive(Clone)]
pub struct SecretKey {
    key: SigningKey,
    lineage: Lineage,
    /// The number of signatures made, for metrics. Clones and successors share the counter.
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

    /// The key that succeeds this one at the server `name`, with a lineage that both keys have
    /// signed. The seed must be secret and random.
    pub fn rotated(&self, name: &ServerName, seed: [u8; 32]) -> Self {
        let new = Self::from_seed(seed);
        let mut lineage = self.lineage.clone();
        lineage.add_step(name, self.public(), Some(self), &new);
        Self { lineage, signatures: self.signatures.clone(), ..new }
    }

    /// The rotations that led to this key.
    #[doc(hidden)]
    pub fn lineage(&self) -> &Lineage {
        &self.lineage
    }

    /// This key's lineage, plus a step from each of the `former` keys (newest first) that it does
    /// not mention. The secrets of those keys are lost, so only this key signs the added steps.
    #[doc(hidden)]
    pub fn lineage_from(&self, name: &ServerName, former: &[PublicKey]) -> Lineage {
        let mut lost = Lineage::default();
        for old in former.iter().rev().filter(|old| !self.lineage.mentions(old)) {
            lost.add_step(name, *old, None, self);
        }
        lost.merge(&self.lineage);
        lost
    }

    /// This key at a server `name` that takes the place of one which had the `former` keys, newest
    /// first. Its lineage then names them, so that its key file keeps them through a loss of data.
    pub fn replacing(&self, name: &ServerName, former: &[PublicKey]) -> Self {
        let others: Vec<_> = former.iter().copied().filter(|key| *key != self.public()).collect();
        Self { lineage: self.lineage_from(name, &others), ..self.clone() }
    }

    /// Reads a key file: a PKCS#8 private key, and after a rotation the block with its lineage.
    pub fn from_pem(pem: &str) -> Result<Self, KeyError> {
        if pem.matches(OWN_BLOCK).count() > pem.matches(LINEAGE_BEGIN).count() {
            return Err(KeyError::NewerFile);
        }
        let (key, block) = match pem.split_once(LINEAGE_BEGIN) {
            Some((key, block)) => (key, Some(block)),
            None => (pem, None),
        };
        let key = SigningKey::from_pkcs8_pem(key.trim()).map_err(|_| KeyError::NotPem)?;
        let lineage = match block {
            Some(block) => read_lineage(block).ok_or(KeyError::BadLineage)?,
            None => Lineage::default(),
        };
        Ok(Self { lineage, ..Self::new(key) })
    }

    /// The text of a key file. It holds the secret, unencrypted.
    pub fn to_pem(&self) -> String {
        let key = self
            .pkcs8()
            .to_pkcs8_pem(LineEnding::LF)
            .expect("an ed25519 key has a PEM form")
            .to_string();
        if self.lineage.steps() == 0 {
            return key;
        }
        let lines: String =
            encode(&self.lineage).chunks(48).map(|line| BASE64.encode(line) + "\n").collect();
        format!("{key}{LINEAGE_BEGIN}\n{lines}{LINEAGE_END}\n")
    }

    /// The PKCS#8 DER that TLS signs with.
    #[doc(hidden)]
    pub fn to_der(&self) -> Vec<u8> {
        self.pkcs8().to_pkcs8_der().expect("an ed25519 key has a DER form").as_bytes().to_vec()
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(self.key.verifying_key())
    }

    /// A secret for one purpose, which reveals nothing of this key or of any other purpose's.
    pub(crate) fn derive(&self, context: &str) -> [u8; 32] {
        blake3::derive_key(context, self.key.as_bytes())
    }

    /// The number of signatures that this key and its clones have made.
    #[doc(hidden)]
    pub fn signatures(&self) -> u64 {
        self.signatures.load(Ordering::Relaxed)
    }

    /// The key for PKCS#8 encoding. The public half is left out, because OpenSSL 3.0 cannot read a
    /// file that has it.
    fn pkcs8(&self) -> KeypairBytes {
        KeypairBytes { secret_key: self.key.to_bytes(), public_key: None }
    }

    pub(crate) fn sign(&self, fields: &Fields) -> Signature {
        self.signatures.fetch_add(1, Ordering::Relaxed);
        let signature = self.key.sign(fields.as_bytes());
        Signature(*signature.r_bytes(), *signature.s_bytes())
    }
}

/// Decodes what follows [`LINEAGE_BEGIN`] in a key file.
fn read_lineage(block: &str) -> Option<Lineage> {
    let digits: String = block.trim_end().strip_suffix(LINEAGE_END)?.split_whitespace().collect();
    decode(&BASE64.decode(digits.as_bytes()).ok()?).ok()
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
        let text = key.to_string();
        assert_eq!(format!(" {}\r\n", text.to_uppercase()).parse(), Ok(key));
        assert_eq!(text[..text.len() - 1].parse::<PublicKey>(), Err(KeyError::Mistyped));
        let typo =
            format!("{}{}{}", &text[..9], if &text[9..10] == "a" { "b" } else { "a" }, &text[10..]);
        assert_eq!(typo.parse::<PublicKey>(), Err(KeyError::Mistyped));
    }

    #[test]
    fn a_key_or_a_key_file_of_a_newer_format_is_named_as_such() {
        let key = SecretKey::from_seed([7; 32]).rotated(&"north".parse().unwrap(), [8; 32]);
        assert_eq!(
            key.public().to_string().replacen("tp1", "tp2", 1).parse::<PublicKey>(),
            Err(KeyError::Newer(2))
        );
        let added =
            key.to_pem() + "-----BEGIN TIDEPOST MORE-----\nAA==\n-----END TIDEPOST MORE-----\n";
        for pem in [key.to_pem().replace("LINEAGE", "LINEAGE 2"), added] {
            assert_eq!(SecretKey::from_pem(&pem).unwrap_err(), KeyError::NewerFile);
        }
    }

    #[test]
    fn a_weak_key_is_refused() {
        let mut identity = [0; 32];
        identity[0] = 1;
        let weak = PublicKey(VerifyingKey::from_bytes(&identity).unwrap());
        assert_eq!(weak.to_string().parse::<PublicKey>(), Err(KeyError::Weak));
        assert_eq!(PublicKey::from_spki(&weak.to_spki()), Err(KeyError::Weak));
        assert!(decode::<PublicKey>(&encode(&weak)).is_err());
    }

    #[test]
    fn a_signature_that_would_fit_every_message_is_refused() {
        let mut identity = [0; 32];
        identity[0] = 1;
        let weak = VerifyingKey::from_bytes(&identity).unwrap();
        let fields = Fields::signed_as("anything");
        let lax = ed25519_dalek::Signature::from_components(identity, [0; 32]);
        assert!(ed25519_dalek::Verifier::verify(&weak, fields.as_bytes(), &lax).is_ok());
        assert_eq!(
            PublicKey(weak).verify(&fields, &Signature(identity, [0; 32])),
            Err(BadSignature)
        );
    }

    #[test]
    fn the_key_file_is_the_short_pkcs8_form_with_either_line_ending() {
        let key = SecretKey::from_seed([7; 32]);
        assert_eq!(key.to_der().len(), 48);
        let read = SecretKey::from_pem(&key.to_pem().replace('\n', "\r\n")).unwrap();
        assert_eq!(read.public(), key.public());
    }
}
