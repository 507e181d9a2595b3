//! The rules about a server's own files: damage that has been found in them, and cleaning that
//! fails. None of these findings keeps a queue from draining.

use super::cause::Cause;
use super::finding::{Finding, Severity};
use super::remedy::Remedy;
use crate::api::DiskStatus;

pub(super) fn of_files(disk: &DiskStatus) -> Vec<Finding> {
    let mut found = Vec::new();
    if !disk.damaged_streams.is_empty() || disk.damaged_others > 0 {
        let streams = disk.damaged_streams.clone();
        let cause = Cause::DamageFound { streams, others: disk.damaged_others };
        let remedies = vec![Remedy::Verify, Remedy::RepairDamage];
        found.push(Finding::advisory(Severity::Error, cause, remedies));
    }
    if let Some(last) = &disk.last_mended {
        let cause = Cause::DamageMended { times: disk.mended, last: last.clone() };
        found.push(Finding::advisory(Severity::Warning, cause, vec![Remedy::CheckDisk]));
    }
    if let Some(error) = &disk.cleaning_error {
        let cause = Cause::CleaningFails { error: error.clone() };
        found.push(Finding::advisory(Severity::Warning, cause, vec![Remedy::CheckDisk]));
    }
    found
}
