//! `tidepost cluster invite` and `remove`, which change which machines are members of a cluster,
//! and so run its one server. Both are requests to the coordinator, the member that serves.
//!
//! Every member has the server's key and tokens. So an invite, the single-use code with which a
//! machine joins, is as secret as those, and a member that is removed still has them until its
//! directory is deleted.

use anyhow::Result;
use axum::http::Method;
use tidepost_wire::MemberName;

use super::CLUSTER_PATH;
use crate::base::output::{self, tell};
use crate::base::wording::listed;
use crate::cli::common::flags::Discarding;
use crate::cli::common::prompt::confirm;
use crate::client::{Call, Client};
use crate::schema::{MemberInvited, MemberRemoval};

pub(super) async fn invite(client: &mut Client, member: MemberName, json: bool) -> Result<()> {
    let invited: MemberInvited =
        client.post(format!("{CLUSTER_PATH}/invites?member={member}")).await?;
    output::secret(&invited.invite, &invited, json)?;
    if json {
        return Ok(());
    }
    tell!(
        "keep this secret, since it gives the server's key to whoever runs \
         `tidepost cluster join INVITE` with it"
    );
    tell!("it works once, within an hour, and only until this coordinator stops");
    Ok(())
}

pub(super) async fn remove(
    client: &mut Client,
    member: MemberName,
    discarding: Discarding,
    json: bool,
) -> Result<()> {
    let call = |dry_run| {
        Call::new(
            Method::DELETE,
            format!("{CLUSTER_PATH}/members?member={member}&dry_run={dry_run}"),
        )
    };
    let describe = |removal: &MemberRemoval| {
        format!("the member {member}, which leaves {} in sync", listed(&removal.in_sync))
    };
    if discarding.asks() {
        let dry_run = true;
        let foreseen = client.request(call(dry_run)).await?;
        confirm(client, &format!("remove {}?", describe(&foreseen))).await?;
    }
    let removal: MemberRemoval = client.request(call(discarding.dry_run)).await?;
    if json {
        output::json(&removal)?;
    } else if discarding.dry_run {
        output::line(format_args!("would remove {}", describe(&removal)))?;
    } else {
        tell!("removed {}", describe(&removal));
        tell!(
            "the cluster's key changes once every other member runs; its directory still holds the \
             server's key and tokens, so delete it, or else run `tidepost key rotate` and replace \
             admin.token"
        );
    }
    Ok(())
}
