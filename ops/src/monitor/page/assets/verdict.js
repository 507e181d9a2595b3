// Draws the band at the top of the status page, and the tab's title: whether all is well with the
// server. When the server stops answering, the band says so and the rest of the page is marked as
// old, so that stale figures never pass for present ones.

/** @import { Status } from "./status.js" */
import { isIndirect } from "./condition.js";
import { find, forceText, setLook, setText } from "./dom.js";
import { count, duration, timeOfDay, whole } from "./format.js";

/**
 * @typedef {{status: Status, at: number}} Answer
 * @typedef {{tone: string, mark: string, headline: string, detail: string}} Verdict
 */

/** The headline for each state other than `ready` and `standby`. */
const STATES = {
  starting: "Starting",
  stopped: "Stopped",
  recovering: "Recovering",
  disk_full: "The disk is full",
  failed: "The disk has failed",
  twin: "Refused as a twin",
};

/** @param {Status} status */
export function showVerdict(status) {
  show(judge(status), status.name, null);
}

/**
 * Says that the server has not answered, and how old the last answer is.
 * @param {Answer | null} last
 * @param {string | null} failure Why the last request failed, or null if its answer is only late.
 * @param {number} now
 */
export function showSilence(last, failure, now) {
  const old = last && `What you see is old: from ${timeOfDay(last.at)}, ${duration((now - last.at) / 1000)} ago.`;
  const advice = failure && "Check that the server runs and can be reached. This page keeps trying.";
  const verdict = {
    tone: "silent",
    mark: "waiting",
    headline: failure ? "The server is not answering" : "Waiting for the server",
    detail: [failure, advice, old].filter(Boolean).join(" "),
  };
  show(verdict, last?.status.name ?? "", old);
}

/**
 * Sums up a status in one headline, from its state and its findings.
 * @param {Status} status
 * @returns {Verdict}
 */
function judge(status) {
  const [errors, warnings] = ["error", "warning"].map(
    (level) => status.findings.filter((finding) => finding.level === level).length,
  );
  const tally = [errors && count(errors, "error"), warnings && count(warnings, "warning")].filter(Boolean).join(", ");
  const orTally = (/** @type {Verdict} */ calm) => {
    if (errors > 0) return { ...calm, tone: "error", mark: "down", headline: tally };
    return warnings > 0 ? { ...calm, tone: "warning", mark: "warning", headline: tally } : calm;
  };
  if (status.state === "starting") {
    const detail = status.cluster ? "It is taking over as the coordinator." : "It is opening its data.";
    return orTally({ tone: "quiet", mark: "waiting", headline: STATES.starting, detail });
  }
  if (status.state === "standby") {
    const leader = status.cluster?.hears_coordinator && status.cluster.coordinator;
    const detail = leader ? `The coordinator is ${leader}, whose page shows the queues.` : "It hears no coordinator.";
    return orTally({ tone: "ok", mark: "up", headline: "Standby", detail });
  }
  if (status.state === "stopped") {
    return { tone: "error", mark: "down", headline: STATES.stopped, detail: "It has closed its data." };
  }
  const detail = status.current ? links(status) : "The counts are the last that were known.";
  if (status.state !== "ready") return { tone: "error", mark: "down", headline: STATES[status.state], detail };
  return orTally({ tone: "ok", mark: "up", headline: "Healthy", detail: `Ready. ${detail}` });
}

/** @param {Status} status */
function links({ peers }) {
  if (peers.length === 0) return "It has no peers.";
  const [up, indirect] = [peers.filter((peer) => peer.link === "up").length, peers.filter(isIndirect).length];
  const sentences = [
    indirect < peers.length && `${whole(up)} of ${count(peers.length - indirect, "link")} up.`,
    indirect > 0 && `${count(indirect, "peer")} by relay or bundle.`,
  ];
  return sentences.filter(Boolean).join(" ");
}

/**
 * @param {Verdict} verdict
 * @param {string} name
 * @param {string | null} old Says how old the rest of the page is, if it is.
 */
function show(verdict, name, old) {
  setLook(find(document, "#verdict"), verdict);
  setText(find(document, "#name"), name);
  forceText(find(document, "#headline"), verdict.headline);
  forceText(find(document, "#detail"), verdict.detail);
  document.title = [verdict.headline, name, "Tidepost"].filter(Boolean).join(" · ");

  const notice = find(document, "#old-notice");
  notice.hidden = old === null;
  forceText(notice, old ?? "");
  document.body.classList.toggle("is-old", old !== null);
}
