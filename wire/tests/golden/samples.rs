//! The harness of the golden test. It compares today's encodings with the samples in `samples.txt`,
//! which are the bytes that releases have written. It also reads the crate's sources, to check that
//! no variant of any serialised enum lacks a sample. Each line of that file is a name, then `hex`
//! or `text`, and then the bytes. The file is only ever appended to.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::{Debug, Display};
use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::str::FromStr;

use bytes::Bytes;
use data_encoding::HEXLOWER;
use serde::de::{DeserializeOwned, Error, Visitor, value};
use serde::{Deserializer, Serialize};
use tidepost_wire::{decode, encode};

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/golden/samples.txt");
const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/src");

/// The released samples, and the progress of one comparison with them.
pub(crate) struct Samples {
    /// The released samples that have not been compared yet.
    released: BTreeMap<String, Bytes>,
    /// The values that were offered for comparison but have no released sample.
    missing: Vec<(String, Bytes)>,
    /// The names of all the values that have been offered.
    compared: BTreeSet<String>,
    /// The enums of which every variant has been compared.
    enums: BTreeSet<&'static str>,
}

impl Samples {
    pub(crate) fn load() -> Self {
        let mut released = BTreeMap::new();
        for line in fs::read_to_string(FILE).unwrap().lines().filter(|line| !line.starts_with('#'))
        {
            let (name, bytes) = match line.splitn(3, ' ').collect::<Vec<_>>()[..] {
                [name, "hex", digits] => (name, HEXLOWER.decode(digits.as_bytes()).unwrap()),
                [name, "text", text] => (name, text.into()),
                _ => panic!("this is no sample: {line}"),
            };
            assert!(
                released.insert(name.to_owned(), bytes.into()).is_none(),
                "{name} is there twice"
            );
        }
        Self { released, missing: Vec::new(), compared: BTreeSet::new(), enums: BTreeSet::new() }
    }

    /// Returns the released bytes without comparing them, because zstd may compress differently
    /// now. If `name` has no sample, this records it as missing and returns `written`.
    pub(crate) fn packed(&mut self, name: &str, written: impl AsRef<[u8]>) -> Bytes {
        assert!(self.compared.insert(name.into()), "two values are named {name}");
        self.released.remove(name).unwrap_or_else(|| {
            let written = Bytes::copy_from_slice(written.as_ref());
            self.missing.push((name.into(), written.clone()));
            written
        })
    }

    /// Returns the released bytes, and asserts that they are those `written` now.
    pub(crate) fn bytes(&mut self, name: &str, written: impl AsRef<[u8]>) -> Bytes {
        let released = self.packed(name, &written);
        assert_eq!(
            HEXLOWER.encode(written.as_ref()),
            HEXLOWER.encode(&released),
            "the bytes of {name} have changed"
        );
        released
    }

    /// Asserts that `value` encodes to the released bytes and decodes from them.
    pub(crate) fn value<T: Sample>(&mut self, name: &str, value: T) -> T {
        let read = decode(&self.bytes(name, encode(&value))).unwrap();
        assert_eq!(value, read, "{name}");
        read
    }

    /// Asserts that `value` is displayed as the released text and parses from it.
    pub(crate) fn text<T: Display + FromStr<Err: Debug> + PartialEq + Debug>(
        &mut self,
        name: &str,
        value: T,
    ) {
        assert_eq!(
            str::from_utf8(&self.bytes(name, value.to_string())).unwrap().parse::<T>().unwrap(),
            value
        );
    }

    /// Compares one value of each variant of an enum, given in the order of their declaration.
    pub(crate) fn variants<T: Sample>(&mut self, values: impl IntoIterator<Item = T>) {
        self.variants_as(values, |value| encode(value).into(), |bytes| decode(bytes).unwrap());
    }

    /// Compares one value of each variant of an enum that has its own framing.
    pub(crate) fn variants_as<T: Sample>(
        &mut self,
        values: impl IntoIterator<Item = T>,
        write: impl Fn(&T) -> Vec<u8>,
        read: impl Fn(&[u8]) -> T,
    ) {
        let mut names = None;
        let mut values = values.into_iter();
        // This always fails, and is called only to fill in `names`.
        drop(T::deserialize(VariantNames(&mut names)));
        let (kind, variants) = names.expect("it is an enum");
        for (number, variant) in variants.iter().enumerate() {
            // The first byte of an encoded enum is the index of its variant.
            let value = values.next().filter(|value| usize::from(encode(value)[0]) == number);
            let value = value.unwrap_or_else(|| {
                panic!("{kind}::{variant} needs a value, in the place {number}")
            });
            assert_eq!(read(&self.bytes(&format!("{kind}/{variant}"), write(&value))), value);
        }
        assert_eq!(values.next(), None);
        self.enums.insert(kind);
    }

    /// Asserts that every value had a sample, every sample a value, and every enum its samples.
    pub(crate) fn assert_whole(self) {
        let missing: Vec<_> = self.missing.iter().map(|(name, _)| name).collect();
        assert!(missing.is_empty(), "{missing:?} have no sample yet; run this test with --ignored");
        assert!(
            self.released.is_empty(),
            "{:?} were released, and are no longer read",
            self.released.keys()
        );
        assert_eq!(
            serialised_enums(),
            self.enums.into_iter().map(String::from).collect(),
            "an enum has no samples"
        );
    }

    /// Appends to the file a sample for each value that had none.
    pub(crate) fn append_missing(self) {
        let mut file = fs::OpenOptions::new().append(true).open(FILE).unwrap();
        for (name, bytes) in self.missing {
            match str::from_utf8(&bytes)
                .ok()
                .filter(|text| text.len() > 16 && text.bytes().all(|b| b.is_ascii_graphic()))
            {
                Some(text) => writeln!(file, "{name} text {text}").unwrap(),
                None => writeln!(file, "{name} hex {}", HEXLOWER.encode(&bytes)).unwrap(),
            }
        }
    }
}

/// A value that can be compared with a sample.
pub(crate) trait Sample: Serialize + DeserializeOwned + PartialEq + Debug {}

impl<T: Serialize + DeserializeOwned + PartialEq + Debug> Sample for T {}

/// The name of every enum in the crate that derives `Serialize`, found by searching the text of the
/// sources.
fn serialised_enums() -> BTreeSet<String> {
    let mut names = BTreeSet::new();
    let mut paths = vec![PathBuf::from(SOURCES)];
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(fs::read_dir(path).unwrap().map(|entry| entry.unwrap().path()));
            continue;
        }
        let source = fs::read_to_string(path).unwrap();
        for (traits, item) in
            source.split("#[derive(").skip(1).filter_map(|rest| rest.split_once(")]"))
        {
            let mut words =
                item.split_whitespace().skip_while(|word| !["enum", "struct"].contains(word));
            if traits.contains("Serialize") && words.next() == Some("enum") {
                names.extend(words.next().map(String::from));
            }
        }
    }
    names
}

/// A deserializer that reads nothing, and records the name and the variants of the enum that calls
/// it.
struct VariantNames<'a>(&'a mut Option<(&'static str, &'static [&'static str])>);

impl<'de> Deserializer<'de> for VariantNames<'_> {
    type Error = value::Error;

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Self::Error> {
        *self.0 = Some((name, variants));
        self.deserialize_any(visitor)
    }

    fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
        Err(Error::custom("there is nothing to read"))
    }

    serde::forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit unit_struct
        newtype_struct seq tuple tuple_struct map struct identifier ignored_any
    }
}
