//! `tidepost queue show`, which describes one queued delta (one write) or prints its records, and
//! changes nothing.
//!
//! A dead letter, which is a delta that did not commit, has a reason of its own. For a delta that
//! is merely waiting, the reason and the next step come from the findings in the server's status,
//! which say what is stuck for the delta's peer.

use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use tidepost_wire::{ContentType, DeltaId};

use crate::base::output;
use crate::base::wording::{age, count, size};
use crate::cli::common::records::write_data;
use crate::client::Client;
use crate::schema::{Content, QueueDetail, QueueEntry, QueueState, StatusBody};

/// The arguments of `tidepost queue show`.
#[derive(Debug, Args)]
pub(crate) struct ShowArgs {
    id: DeltaId,
    /// Print the delta's records instead, as `read` would
    #[arg(long)]
    payload: bool,
}

pub(super) async fn run(client: &mut Client, args: ShowArgs, json: bool) -> Result<()> {
    let ShowArgs { id, payload } = args;
    let detail: QueueDetail = client.get(format!("/v1/admin/queue/{id}?payload={payload}")).await?;
    if payload && let Some(damage) = &detail.damage {
        bail!("the records of {id} cannot be read: {damage}");
    }
    if json {
        return output::json(&detail);
    }
    let Some(records) = &detail.payload else {
        let status: StatusBody = client.get("/v1/admin/status").await?;
        print_facts(&detail)?;
        return print_advice(&detail, &status);
    };
    let content_type =
        detail.content.and_then(|content| content.content_type).unwrap_or_else(ContentType::binary);
    let mut text = Vec::new();
    for record in records {
        write_data(&mut text, &serde_json::from_str(record.get())?, &content_type)?;
    }
    output::records(&text)
}

fn print_field(name: &str, value: &str) -> Result<()> {
    output::line(format_args!("{name:<8}{value}"))
}

fn print_facts(detail: &QueueDetail) -> Result<()> {
    let QueueEntry { id, peer, stream, state, age_s, reason } = &detail.entry;
    let state = match state {
        QueueState::Outbound if detail.may_drop => format!("outbound to {peer}, never sent"),
        QueueState::Outbound => format!("outbound to {peer}, perhaps sent"),
        QueueState::Unsettled => format!("unsettled: on the disk of {peer}, with no outcome yet"),
        QueueState::Inbound => format!("inbound from {peer}, not yet committed"),
        QueueState::Dead => "dead".into(),
    };
    print_field("id", id)?;
    print_field("stream", stream)?;
    print_field("state", &state)?;
    print_field("age", &age(Duration::from_secs(*age_s)))?;
    if let Some(content) = &detail.content {
        print_content(content)?;
    }
    if let Some(damage) = &detail.damage {
        print_field("damage", damage)?;
    }
    if let Some(reason) = reason {
        print_field("reason", reason)?;
    }
    Ok(())
}

fn print_content(content: &Content) -> Result<()> {
    let mut terms = vec![content.change.as_str()];
    terms.extend(content.conditions.iter().map(String::as_str));
    if content.has_idempotency_key {
        terms.push("with an idempotency key");
    }
    print_field("change", &terms.join(", "))?;
    if let Some(content_type) = &content.content_type {
        let records = count(content.records.into(), "record");
        print_field("holds", &format!("{records} of {content_type}, {}", size(content.bytes)))?;
    }
    Ok(())
}

/// Prints what to do next about a damaged delta, a dead letter, or a delta that waits.
fn print_advice(detail: &QueueDetail, status: &StatusBody) -> Result<()> {
    let QueueEntry { id, peer, reason, .. } = &detail.entry;
    if detail.damage.is_some() && detail.may_drop {
        return print_field(
            "next",
            &format!("submit it again from its source, and run `tidepost queue drop {id}`"),
        );
    }
    // Only a dead letter has a reason of its own.
    if reason.is_some() {
        let next = format!(
            "mend the cause and run `tidepost queue requeue {id}`, or `tidepost queue drop {id}`"
        );
        return print_field("next", &next);
    }
    for finding in &status.findings {
        if finding.blocks && finding.is_about(Some(peer)) {
            print_field("reason", &finding.what)?;
            print_field("next", &finding.next)?;
        }
    }
    Ok(())
}
