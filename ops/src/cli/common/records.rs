//! Turns records, as the API gives them in JSON, into what `read`, `feed` and `queue show` print.
//! JSON and text get a line for each record. Binary records are written as they are, end to end.

use anyhow::Result;
use data_encoding::BASE64;
use serde::Deserialize;
use serde_json::value::RawValue;
use tidepost_wire::ContentType;

use crate::base::json_lines::end_json_line;

/// The part of a record's JSON that holds its data. One of the two fields is present.
#[derive(Deserialize)]
pub(crate) struct RecordData<'a> {
    /// A JSON record itself, or a text record as a string.
    #[serde(borrow, default, deserialize_with = "some_even_if_null")]
    data: Option<&'a RawValue>,
    data_base64: Option<&'a str>,
}

/// By itself, serde would take the record `null` for a missing field.
fn some_even_if_null<'de, D: serde::Deserializer<'de>>(
    value: D,
) -> Result<Option<&'de RawValue>, D::Error> {
    Deserialize::deserialize(value).map(Some)
}

/// Adds `json` to `text` as one line.
pub(crate) fn write_json(text: &mut Vec<u8>, json: &RawValue) {
    let start = text.len();
    text.extend_from_slice(json.get().as_bytes());
    end_json_line(text, start);
}

/// Adds the data of `record` to `text`, without the version, id and other fields around it.
pub(crate) fn write_data(
    text: &mut Vec<u8>,
    record: &RecordData<'_>,
    content_type: &ContentType,
) -> Result<()> {
    let RecordData { data, data_base64 } = record;
    let bytes = match data {
        Some(json) if content_type.is_json() => {
            write_json(text, json);
            return Ok(());
        }
        Some(string) => serde_json::from_str::<String>(string.get())?.into_bytes(),
        None => BASE64.decode(data_base64.unwrap_or_default().as_bytes())?,
    };
    text.extend_from_slice(&bytes);
    if content_type.has_line_records() && !bytes.ends_with(b"\n") {
        text.push(b'\n');
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn printed(record: &str, content_type: &str) -> Vec<u8> {
        let mut text = Vec::new();
        write_data(
            &mut text,
            &serde_json::from_str(record).unwrap(),
            &content_type.parse().unwrap(),
        )
        .unwrap();
        text
    }

    #[test]
    fn json_and_text_records_take_one_line_each_and_binary_ones_are_unchanged() {
        assert_eq!(printed("{\"data\":null}", "application/json"), b"null\n");
        assert_eq!(printed("{\"data\":[1,\r\n2]}", "application/json"), b"[1,2]\n");
        assert_eq!(printed(r#"{"data":"a"}"#, "text/plain"), b"a\n");
        assert_eq!(printed(r#"{"data":"a\n"}"#, "text/plain"), b"a\n");
        assert_eq!(printed(r#"{"data_base64":"AP8="}"#, "application/octet-stream"), [0, 255]);
    }
}
