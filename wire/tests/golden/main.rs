//! The golden test of the wire format: every release must decode the released bytes to the same
//! values, and encode those values to the same bytes.
//!
//! `trust`, `history`, `link`, `mesh` and `cluster` each build the values of one group of formats,
//! partly from the constants in `values`, and `samples` compares them. The released bytes are in
//! `samples.txt`, and docs/wire-format.md describes them. If this test fails on a sample that is
//! there, the code is wrong and the sample is right. For a new variant, give it a value here and
//! run `cargo test --test golden -- --ignored`, which only ever appends.

mod cluster;
mod history;
mod link;
mod mesh;
mod samples;
mod trust;
mod values;

use self::samples::Samples;

fn compare_all() -> Samples {
    let mut samples = Samples::load();
    for check in [trust::check, history::check, link::check, mesh::check, cluster::check] {
        check(&mut samples);
    }
    samples
}

#[test]
fn every_released_sample_is_read_and_written_as_before_and_every_variant_has_one() {
    compare_all().assert_whole();
}

#[test]
#[ignore = "changes samples.txt"]
fn add_missing_samples() {
    compare_all().append_missing();
}
