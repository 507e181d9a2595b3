//! Findings about two running copies of one directory.

use tidepost_replicator::{PeerStatus, TwinCopy, TwinStatus};

use super::Findings;
use crate::schema::{Level, time_text};

const ONE_COPY: &str = "stop the copy that should not run, and keep its directory until you have seen what only it holds; \
                        a second site needs a name and a key of its own, from `tidepost init`";

fn described(copy: &TwinCopy) -> String {
    format!("at {}, started {}", copy.address, time_text(copy.started_at))
}

impl Findings<'_> {
    pub(super) fn of_twins(&mut self, peer: &PeerStatus) {
        let name = &peer.name;
        for TwinStatus { server, linked, refused, .. } in &peer.twins {
            let (first, second) = (described(linked), described(refused));
            let whose_link = if refused.is_this_one {
                format!("the other copy ({first}) has the link to {name}, and this one is refused")
            } else if linked.is_this_one {
                format!("this copy has the link to {name}, and the other ({second}) is refused")
            } else {
                format!("one ({first}) has the link, and the other ({second}) is refused")
            };
            let what = format!("{server} has a twin: two copies of its directory are running; {whose_link}");
            if refused.is_this_one {
                self.add(Level::Error, Some(name), what, ONE_COPY);
            } else {
                self.mention(Level::Error, Some(name), what, ONE_COPY);
            }
        }
    }
}
