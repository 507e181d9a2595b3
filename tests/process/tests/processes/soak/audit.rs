//! The soak test's audit: compares a copy of a stream with what its writers had acknowledged, and
//! lists each record that is lost, repeated, reordered or was never sent.

/// All that one writer has had acknowledged, in its order.
pub(super) struct Ledger {
    pub(super) writer: String,
    pub(super) stream: &'static str,
    /// The padding of each record, by its number.
    pub(super) paddings: Vec<&'static str>,
}

impl Ledger {
    /// The JSON of the record with this number.
    pub(super) fn record(&self, number: usize, padding: &str) -> String {
        format!("\"{} {number} {padding}\"", self.writer)
    }
}

/// What is wrong with one record, which is named by its writer and its number.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Flaw<'a> {
    Lost(&'a str, usize),
    Repeated(&'a str, usize),
    /// The record comes after a later one of the same writer.
    Reordered(&'a str, usize),
    NeverSent {
        version: usize,
    },
}

/// Lists the flaws of `copy`, which has a record on each line. `ledgers` are those of the stream's
/// writers.
pub(super) fn audit<'a>(copy: &str, ledgers: &[&'a Ledger]) -> Vec<Flaw<'a>> {
    let identify = |record: &str| {
        let mut words = record.strip_prefix('"')?.split(' ');
        let (name, number) = (words.next()?, words.next()?.parse::<usize>().ok()?);
        let writer = ledgers.iter().position(|ledger| ledger.writer == name)?;
        (record == ledgers[writer].record(number, ledgers[writer].paddings.get(number)?))
            .then_some((writer, number))
    };
    let mut seen: Vec<_> =
        ledgers.iter().map(|ledger| vec![false; ledger.paddings.len()]).collect();
    let (mut highest, mut flaws) = (vec![0; ledgers.len()], Vec::new());
    for (record, version) in copy.lines().zip(1..) {
        let Some((writer, number)) = identify(record) else {
            flaws.push(Flaw::NeverSent { version });
            continue;
        };
        if seen[writer][number] {
            flaws.push(Flaw::Repeated(&ledgers[writer].writer, number));
        } else if number < highest[writer] {
            flaws.push(Flaw::Reordered(&ledgers[writer].writer, number));
        }
        (seen[writer][number], highest[writer]) = (true, highest[writer].max(number));
    }
    for (ledger, seen) in ledgers.iter().zip(seen) {
        flaws.extend(
            (0..seen.len())
                .filter(|number| !seen[*number])
                .map(|number| Flaw::Lost(&ledger.writer, number)),
        );
    }
    flaws
}

#[test]
fn the_audit_names_a_record_that_is_lost_repeated_swapped_or_never_sent() {
    let [p, q] = ["p", "q"].map(|name| Ledger {
        writer: name.into(),
        stream: "s",
        paddings: vec!["x", "", "z"],
    });
    let whole = [(&p, 0), (&q, 0), (&q, 1), (&p, 1), (&p, 2), (&q, 2)]
        .map(|(by, n)| by.record(n, by.paddings[n]));
    let flaws_after = |plant: fn(&mut Vec<String>)| {
        let mut records = whole.to_vec();
        plant(&mut records);
        audit(&crate::lines(&records), &[&p, &q])
    };
    assert_eq!(flaws_after(|_| ()), []);
    assert_eq!(flaws_after(|records| records.swap(0, 1)), [], "writers may take turns in any way");
    assert_eq!(flaws_after(|records| drop(records.remove(3))), [Flaw::Lost("p", 1)]);
    assert_eq!(flaws_after(|records| records.truncate(5)), [Flaw::Lost("q", 2)]);
    assert_eq!(flaws_after(|records| records.push(records[4].clone())), [Flaw::Repeated("p", 2)]);
    assert_eq!(flaws_after(|records| records.swap(1, 2)), [Flaw::Reordered("q", 0)]);
    assert_eq!(
        flaws_after(|records| records.push("\"p 3 x\"".into())),
        [Flaw::NeverSent { version: 7 }]
    );
    let altered = flaws_after(|records| records[0] = "\"p 0 y\"".into());
    assert_eq!(altered, [Flaw::NeverSent { version: 1 }, Flaw::Lost("p", 0)]);
}
