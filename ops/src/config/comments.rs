//! Replaces a value in the configuration file without losing an operator's comments: those around
//! the value, and those between the items if it is a list.
//!
//! An item that stays keeps its comments. One that goes and has comments is commented out, so that
//! they still have something to refer to. This changes only the parsed document, and `edit.rs`
//! writes the file.

use toml_edit::{Array, RawString, Value};

/// What starts each line within a list that has an item on each line.
const NEW_LINE: &str = "\n    ";

/// An item of a list, with its comments.
struct Line<'a> {
    /// The comments on the lines above the item.
    above: Vec<&'a str>,
    item: &'a Value,
    /// The comment at the end of the item's own line.
    beside: Option<&'a str>,
}

/// The comments between two items of a list, or between an item and a bracket.
#[derive(Default)]
struct Gap<'a> {
    /// The comment on the line on which the gap begins, which belongs to what is before the gap.
    first_line: Option<&'a str>,
    /// The comments on lines of their own, which belong to what is after the gap.
    later_lines: Vec<&'a str>,
}

/// Replaces `old` with `new`, and carries the comments over.
pub(super) fn replace(old: &mut Value, mut new: Value) {
    if let Some(old_list) = old.as_array()
        && let Some(new_list) = new.as_array()
        && let Some(commented) = with_comments_of(old_list, new_list)
    {
        new = commented;
    }
    *new.decor_mut() = old.decor().clone();
    *old = new;
}

/// The list `new` with an item on each line and the comments of `old`, unless that has none.
fn with_comments_of(old: &Array, new: &Array) -> Option<Value> {
    let gaps = gaps_of(old);
    let opening = gaps.first()?.first_line;
    let closing = &gaps.last()?.later_lines;
    let lines = old.iter().enumerate().map(|(index, item)| Line {
        above: gaps[index].later_lines.clone(),
        item,
        beside: gaps[index + 1].first_line,
    });
    let mut commented: Vec<_> =
        lines.filter(|line| line.beside.is_some() || !line.above.is_empty()).collect();
    if opening.is_none() && commented.is_empty() && closing.is_empty() {
        return None;
    }
    let mut text = format!("[{}", after_a_space(opening));
    for item in new {
        let line = match commented.iter().position(|line| line.item.as_str() == item.as_str()) {
            Some(index) => Line { item, ..commented.remove(index) },
            None => Line { above: Vec::new(), item, beside: None },
        };
        text += &line.text("");
    }
    text.extend(commented.iter().map(|gone| gone.text("# ")));
    text.extend(closing.iter().flat_map(|comment| [NEW_LINE, comment]));
    (text + "\n]").parse().ok()
}

/// The gap before each item of the list, and then the gap after the last.
fn gaps_of(list: &Array) -> Vec<Gap<'_>> {
    let mut gaps = Vec::new();
    let mut before_comma = "";
    for item in list {
        gaps.push(Gap::of(before_comma, raw(item.decor().prefix())));
        before_comma = raw(item.decor().suffix());
    }
    gaps.push(Gap::of(before_comma, raw(Some(list.trailing()))));
    gaps
}

fn raw(text: Option<&RawString>) -> &str {
    text.and_then(RawString::as_str).unwrap_or_default()
}

fn after_a_space(comment: Option<&str>) -> String {
    comment.map_or(String::new(), |comment| format!(" {comment}"))
}

impl<'a> Gap<'a> {
    /// Finds the comments in the text on both sides of a comma, which has only those and spaces.
    fn of(before_comma: &'a str, after_comma: &'a str) -> Self {
        let mut gap = Self::default();
        let mut is_first_line = true;
        for line in before_comma.split_inclusive('\n').chain(after_comma.split_inclusive('\n')) {
            match line.trim() {
                "" => {}
                comment if is_first_line => gap.first_line = Some(comment),
                comment => gap.later_lines.push(comment),
            }
            if line.ends_with('\n') {
                is_first_line = false;
            }
        }
        gap
    }
}

impl Line<'_> {
    /// The item with its comments, and with `prefix` in front of it.
    fn text(&self, prefix: &str) -> String {
        let above: String = self.above.iter().flat_map(|comment| [NEW_LINE, comment]).collect();
        let item = self.item.clone().decorated("", "").to_string().replace(['\r', '\n'], "");
        format!("{above}{NEW_LINE}{prefix}{item},{}", after_a_space(self.beside))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn replaced(old: &str, new: &[&str]) -> String {
        let mut value: Value = old.parse().unwrap();
        replace(&mut value, Array::from_iter(new.iter().copied()).into());
        value.to_string()
    }

    #[test]
    fn comments_follow_their_items_and_an_item_that_goes_is_commented_out() {
        let old = "[ # start\n# above a\n'a', # beside a\n'b', # beside b\n'c',\n# end\n]";
        let expected = [
            "[ # start",
            "    \"d\",",
            "    # above a",
            "    \"a\", # beside a",
            "    # 'b', # beside b",
            "    # end",
            "]",
        ];
        assert_eq!(replaced(old, &["d", "a"]), expected.join("\n"));
    }

    #[test]
    fn a_list_with_no_comments_is_simply_replaced() {
        assert_eq!(replaced("[\n'a',\n]", &["b", "c"]), r#"["b", "c"]"#);
    }
}
