//! Medians, rounded numbers and Markdown tables, in the form that `docs/performance.md` shows.
//! These are pure functions, and the benchmarks print what they return.

/// The median of `values`, which must not be empty.
pub(crate) fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    (values[(values.len() - 1) / 2] + values[values.len() / 2]) / 2.0
}

/// Formats a number to three significant digits, with commas between thousands and at most four
/// decimals.
pub(crate) fn rounded(value: f64) -> String {
    if !value.is_normal() {
        return value.to_string();
    }
    let decimals = 2 - value.abs().log10().floor() as i32;
    if decimals > 0 {
        return format!("{value:.*}", decimals.min(4) as usize);
    }
    let step = 10_f64.powi(-decimals);
    let digits = format!("{:.0}", (value / step).round() * step);
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// The table cell that says whether a figure reached its target.
pub(crate) fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "**missed**" }
}

/// A Markdown table, or the empty string if there are no rows.
pub(crate) fn table<'a>(
    titles: impl IntoIterator<Item = &'a str>,
    rows: impl IntoIterator<Item = Vec<String>>,
) -> String {
    let titles: Vec<_> = titles.into_iter().collect();
    let rows: String =
        rows.into_iter().map(|cells| format!("| {} |\n", cells.join(" | "))).collect();
    if rows.is_empty() {
        rows
    } else {
        format!("| {} |\n{}|\n{rows}", titles.join(" | "), "|---".repeat(titles.len()))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn numbers_keep_three_digits() {
        let shown = [0.0, 0.04321, 1.0, 12.345, 999.6, 1_234_567.0].map(super::rounded);
        assert_eq!(shown, ["0", "0.0432", "1.00", "12.3", "1,000", "1,230,000"]);
    }
}
