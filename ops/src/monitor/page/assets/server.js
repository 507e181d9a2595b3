// Draws the status page's facts about this server itself, and the list of what it has refused.
// While the server's data is not open, its counts are shown as unknown and never as 0.

/** @import { Status } from "./status.js" */
import { isOpen } from "./condition.js";
import { find, fromTemplate, setChildren, setFacts, setText } from "./dom.js";
import { UNKNOWN, bytes, count, dateAndTime, duration, whole } from "./format.js";

/** The most broken streams that a status lists. */
const BROKEN_LISTED = 1000;
/** A longer name may be cut short at the top of the page, so it is also given in full here. */
const NAME_THAT_FITS = 16;
const EXITS = { clean: "stopped cleanly", crash: "crashed" };

/** @param {Status} status */
export function showServer(status) {
  const counted = (/** @type {string} */ text) => (isOpen(status) ? text : UNKNOWN);
  const oldest = status.inbound > 0 ? `, oldest ${duration(status.inbound_age_s)}` : "";
  const broken = status.broken_streams.length;
  const relayUse = `${bytes(status.relay_bytes)} of ${bytes(status.relay_limit_bytes)}`;
  setFacts(find(document, "#server dl"), {
    "Full name": status.name.length > NAME_THAT_FITS ? status.name : null,
    State: status.state.replace("_", " ") + (status.paused ? ", paused" : ""),
    Version: status.version,
    Cause: status.error,
    "Yet to meet": status.recovering?.awaited.join(", ") || null,
    Inbound: counted(count(status.inbound, "delta") + oldest),
    "Dead letters": counted(whole(status.dead_letters)),
    "Broken streams": counted(whole(broken) + (broken >= BROKEN_LISTED ? " or more" : "")),
    "Relay store": status.relay_deltas > 0 ? `${count(status.relay_deltas, "delta")}, ${relayUse}` : null,
    "Free disk": status.free_bytes === null ? UNKNOWN : bytes(status.free_bytes),
    Started: status.started_at && dateAndTime(status.started_at),
    "Last run": status.last_exit && EXITS[status.last_exit],
  });
}

/** @param {Status} status */
export function showRefusals({ refused }) {
  const section = find(document, "#refusals");
  section.hidden = refused.length === 0;
  setChildren(find(section, "dl"), refused, {
    key: ({ reason }) => reason,
    create: () => fromTemplate("fact"),
    update(fact, refusal) {
      setText(find(fact, "dt"), `${refusal.reason}: ${count(refusal.count, "time")}, the last`);
      setText(find(fact, "bdi"), refusal.last);
    },
  });
}
