//! Replacing a value in the file without losing the comments round it, or inside it if it is a list.

use toml_edit::{Array, RawString, Value};

const INDENT: &str = "\n    ";

/// An item of a list, with the comments on the lines above it and the one at the end of its own.
struct Line<'a> {
    above: Vec<&'a str>,
    item: &'a Value,
    beside: Option<&'a str>,
}

pub(super) fn replace(old: &mut Value, mut new: Value) {
    if let Some((old, list)) = old.as_array().zip(new.as_array()) {
        new = commented_like(old, list).unwrap_or(new);
    }
    *new.decor_mut() = old.decor().clone();
    *old = new;
}

fn raw(text: Option<&RawString>) -> &str {
    text.and_then(RawString::as_str).unwrap_or_default()
}

/// Of the comments between two items, the one that ends the first item's line, and those below that.
fn comments(between: [&str; 2]) -> (Option<&str>, Vec<&str>) {
    let (mut beside, mut below, mut is_first_line) = (None, Vec::new(), true);
    for line in between.into_iter().flat_map(|text| text.split_inclusive('\n')) {
        match line.trim() {
            "" => {}
            comment if is_first_line => beside = Some(comment),
            comment => below.push(comment),
        }
        is_first_line &= !line.ends_with('\n');
    }
    (beside, below)
}

/// `new` with an item on each line, if `old` has comments. One that has them and has gone stays as a comment itself.
fn commented_like(old: &Array, new: &Array) -> Option<Value> {
    let ends = [""].into_iter().chain(old.iter().map(|item| raw(item.decor().suffix())));
    let starts = old.iter().map(|item| raw(item.decor().prefix())).chain([raw(Some(old.trailing()))]);
    let (besides, mut aboves): (Vec<_>, Vec<_>) = ends.zip(starts).map(|(end, start)| comments([end, start])).unzip();
    let (opening, closing) = (besides[0], aboves.pop()?);
    let lines = old.iter().zip(aboves).zip(&besides[1..]).map(|((item, above), &beside)| Line { above, item, beside });
    let mut commented: Vec<_> = lines.filter(|line| line.beside.is_some() || !line.above.is_empty()).collect();
    if opening.is_none() && commented.is_empty() && closing.is_empty() {
        return None;
    }
    let mut text = format!("[{}", spaced(opening));
    for item in new {
        let known = commented.iter().position(|line| line.item.as_str() == item.as_str());
        let line = known.map_or(Line { above: Vec::new(), item, beside: None }, |at| commented.remove(at));
        text += &Line { item, ..line }.text("");
    }
    text.extend(commented.iter().map(|gone| gone.text("# ")));
    text.extend(closing.iter().flat_map(|comment| [INDENT, comment]));
    (text + "\n]").parse().ok()
}

fn spaced(comment: Option<&str>) -> String {
    comment.map_or(String::new(), |comment| format!(" {comment}"))
}

impl Line<'_> {
    fn text(&self, mark: &str) -> String {
        let above: String = self.above.iter().flat_map(|comment| [INDENT, comment]).collect();
        let item = self.item.clone().decorated("", "").to_string().replace(['\r', '\n'], "");
        format!("{above}{INDENT}{mark}{item},{}", spaced(self.beside))
    }
}
