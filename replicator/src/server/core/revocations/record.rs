//! The record of revocations as a whole: encrypting its pages for the peers, and merging a page that
//! a peer gives back.

use tidepost_queues::{RecoveryTables, Result, Store};
use tidepost_wire::{Deposit, Revoked, limits};

use super::access::{is_overruled, restate_entry, take_returned_access};
use crate::api::Event;
use crate::server::core::base::{DeferredTask, Effect, Effects, Env};

/// Encrypts every page again, as is needed after a change of the record or of the server's key.
pub(crate) fn encrypt_record(store: &Store, env: &mut Env) -> Result<()> {
    (0..limits::REVOCATION_PAGES as u8).try_for_each(|page| encrypt_page(store, env, page))
}

/// Encrypts one page again.
pub(crate) fn encrypt_page(store: &Store, env: &mut Env, page: u8) -> Result<()> {
    let deposit = Deposit::new(&store.revocation_page(page)?, &env.key);
    env.deposits.set(page, deposit);
    Ok(())
}

/// Adds the entries of a deposit that the record lacks, and has them put in force. A deposit that
/// cannot be opened is ignored: it may have been made with an earlier key.
pub(super) fn take_returned(
    tables: &mut RecoveryTables,
    env: &Env,
    out: &mut Effects,
    deposit: &Deposit,
) -> Result<()> {
    let returned = deposit.open(&env.key).unwrap_or_default();
    let mut has_news = false;
    for entry in returned.entries() {
        let mut page = tables.revocation_page(entry.revoked.page())?;
        let is_new = page.merge(entry.clone());
        if is_new {
            has_news = true;
            tables.set_revocation_page(entry.revoked.page(), &page);
        }
        match &entry.revoked {
            Revoked::Access { grantee, left } => {
                let revoked =
                    take_returned_access(tables, env, grantee, left.as_ref(), entry.number)?;
                // The record must show what holds, for a later restore. That is not so if a new entry
                // has been overruled here, or if an old one has taken effect.
                let is_record_wrong = if is_new {
                    is_overruled(tables, grantee, entry.number)?
                } else {
                    revoked.is_some()
                };
                if is_record_wrong {
                    restate_entry(tables, env, grantee)?;
                }
                if let Some(description) = revoked {
                    has_news = true;
                    out.after_sync(tables, Effect::Report(Event::Revoked { description }));
                }
            }
            Revoked::Trim(part) if is_new => {
                // New writes must get stamps above those of the trimmed records.
                tables.observe_lamport(part.stamp);
                tables.set_returned_trim(part);
            }
            Revoked::Trim(_) => {}
        }
    }
    if has_news {
        out.defer(DeferredTask::EnforceRevocations);
    }
    Ok(())
}
