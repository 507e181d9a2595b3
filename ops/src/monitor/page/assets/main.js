// The entry point of the status page. It starts the polling of `status.json`, hands each answer to
// the parts that draw the page, and marks the page as old when answers stop. The page only reads:
// it sends the server nothing else.

/** @import { Answer } from "./verdict.js" */
import { showCluster } from "./cluster.js";
import { conditions } from "./condition.js";
import { find } from "./dom.js";
import { showFindings } from "./findings.js";
import { PeerHistory } from "./history.js";
import { showMap } from "./map.js";
import { drawCharts, showPeers } from "./peers.js";
import { FRESH_MS, poll } from "./poll.js";
import { showRefusals, showServer } from "./server.js";
import { showSilence, showVerdict } from "./verdict.js";

/** How often the page checks whether its last answer has become old. */
const AGEING_MS = 1000;

const seen = new PeerHistory();
/** @type {Answer | null} */
let last = null;
/** @type {string | null} */
let failure = null;

/** @param {Answer} answer */
function show({ status, at }) {
  const peers = conditions(status);
  seen.record(status, at);
  find(document, "main").hidden = false;
  showVerdict(status);
  showFindings(status);
  showCluster(status);
  showMap(status, peers);
  showServer(status);
  showRefusals(status);
  showPeers(status, peers);
}

/**
 * Marks the page as old if the last request failed or its answer is overdue. A hidden tab may ask
 * only rarely, so a late answer there is no sign of trouble.
 */
function markIfOld() {
  const now = Date.now();
  const isLate = last !== null && now - last.at > FRESH_MS && !document.hidden;
  if (failure !== null || isLate) showSilence(last, failure, now);
}

function draw() {
  if (!document.hidden) drawCharts(seen, Date.now());
}

setInterval(markIfOld, AGEING_MS);
addEventListener("resize", draw);
document.addEventListener("toggle", draw, { capture: true });
poll((outcome) => {
  if ("status" in outcome) {
    const answer = { status: outcome.status, at: Date.now() };
    show(answer);
    [last, failure] = [answer, null];
  } else {
    failure = outcome.failure;
    seen.recordFailure();
    markIfOld();
  }
  draw();
});
