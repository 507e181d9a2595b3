// The facts about this server itself.

/** @import { Status } from "./status.js" */
import { isOpen } from "./condition.js";
import { find, setFacts } from "./dom.js";
import { UNKNOWN, bytes, count, dateAndTime, duration, whole } from "./format.js";

/** The status lists no more than these. */
const BROKEN_LISTED = 1000;
/** A longer name may be cut short at the top of the page. */
const NAME_THAT_FITS = 16;
const EXITS = { clean: "stopped cleanly", crash: "crashed" };

/** @param {Status} status */
export function showServer(status) {
  const counted = (/** @type {string} */ text) => (isOpen(status) ? text : UNKNOWN);
  const oldest = status.inbound > 0 ? `, oldest ${duration(status.inbound_age_s)}` : "";
  const broken = status.broken_streams.length;
  setFacts(find(document, "#server dl"), {
    "Full name": status.name.length > NAME_THAT_FITS ? status.name : null,
    State: status.state.replace("_", " ") + (status.paused ? ", paused" : ""),
    Version: status.version,
    Cause: status.error,
    "Yet to meet": status.recovering?.awaited.join(", ") || null,
    Inbound: counted(count(status.inbound, "delta") + oldest),
    "Dead letters": counted(whole(status.dead_letters)),
    "Broken streams": counted(whole(broken) + (broken >= BROKEN_LISTED ? " or more" : "")),
    "Free disk": status.free_bytes === null ? UNKNOWN : bytes(status.free_bytes),
    Started: status.started_at && dateAndTime(status.started_at),
    "Last run": status.last_exit && EXITS[status.last_exit],
  });
}
