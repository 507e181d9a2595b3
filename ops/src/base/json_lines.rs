//! Puts JSON values on one line each.

/// Makes a line of the JSON value that `text` has from `start` on. A line break in JSON can only
/// stand between tokens, so dropping it changes no value.
pub(crate) fn end_json_line(text: &mut Vec<u8>, start: usize) {
    if memchr::memchr2(b'\n', b'\r', &text[start..]).is_some() {
        let value = text.split_off(start);
        text.extend(value.into_iter().filter(|byte| !matches!(byte, b'\n' | b'\r')));
    }
    text.push(b'\n');
}
