// Draws a card on the status page for each peer (another server): its link, what waits for it, and
// charts of the recent past. Queues are counted in deltas, each one atomic write. When there are
// many peers, only the cards of those in trouble open by themselves.

/** @import { Chart } from "./chart.js" */
/** @import { Condition } from "./condition.js" */
/** @import { PeerHistory } from "./history.js" */
/** @import { Peer, Status } from "./status.js" */
import { drawChart, showLegend } from "./chart.js";
import { isSick, lastHeard } from "./condition.js";
import { find, forceText, fromTemplate, setChildren, setFacts, setLook, setText } from "./dom.js";
import { bytes, count, duration, milliseconds, whole } from "./format.js";
import { measure } from "./history.js";

/** The most cards that open by themselves. */
const MOST_OPEN = 8;

/** @type {Chart[]} */
const CHARTS = [
  {
    title: "Queues",
    unit: "deltas",
    format: whole,
    series: [
      { measure: "outbound", label: "outbound" },
      { measure: "unsettled", label: "unsettled" },
      { measure: "lag", label: "follower lag" },
    ],
  },
  { title: "Ack latency", unit: "ms", format: milliseconds, series: [{ measure: "ack", label: "smoothed" }] },
  {
    title: "Window",
    unit: "messages",
    format: whole,
    series: [
      { measure: "window", label: "window" },
      { measure: "inFlight", label: "in flight" },
    ],
  },
];

const section = find(document, "#peers");
const list = find(section, "div");
/** @type {WeakSet<Element>} A card opens by itself only once, so that it stays as the operator leaves it. */
const opened = new WeakSet();

document.addEventListener("click", ({ target }) => {
  const anchor = target instanceof Element && target.closest("a[href^='#']")?.getAttribute("href");
  if (anchor) document.getElementById(anchor.slice(1))?.setAttribute("open", "");
});

/** @param {string} name */
export function peerAnchor(name) {
  return `peer-${name}`;
}

/**
 * @param {Status} status
 * @param {Condition[]} conditions
 */
export function showPeers(status, conditions) {
  section.hidden = conditions.length === 0;
  setChildren(list, conditions, {
    key: ({ peer }) => peer.name,
    create: ({ peer }) => createCard(peer.name),
    update(card, condition) {
      const deservesRoom = conditions.length <= MOST_OPEN || isSick(condition.tone);
      if (deservesRoom && conditions.indexOf(condition) < MOST_OPEN && !opened.has(card)) {
        opened.add(card);
        card.setAttribute("open", "");
      }
      updateCard(card, condition, status.current);
    },
  });
}

/**
 * Draws the charts of the cards that are open.
 * @param {PeerHistory} history
 * @param {number} now
 */
export function drawCharts(history, now) {
  // Every width is read before anything is drawn, so that the page is laid out only once.
  const cards = [...list.querySelectorAll(".peer[open]")].map((card) => ({
    card,
    width: find(card, ".chart").clientWidth,
  }));
  for (const { card, width } of cards) {
    const samples = history.of(card.getAttribute("data-name") ?? "");
    card.querySelectorAll(".chart").forEach((figure, index) => drawChart(figure, CHARTS[index], samples, width, now));
  }
}

/** @param {string} name */
function createCard(name) {
  const card = fromTemplate("peer");
  card.id = peerAnchor(name);
  card.dataset.name = name;
  setText(find(card, "h3 bdi"), name);
  find(card, ".charts").append(...CHARTS.map(() => fromTemplate("chart")));
  return card;
}

/**
 * @param {HTMLElement} card
 * @param {Condition} condition
 * @param {boolean} current
 */
function updateCard(card, condition, current) {
  const { peer } = condition;
  const waiting = peer.outbound + peer.unsettled + peer.follower_lag;
  setLook(card, condition);
  forceText(find(card, ".state"), condition.phrase);
  setText(find(card, ".backlog"), backlog(peer, waiting) + (current ? "" : ", when last known"));
  find(card, ".last-error").hidden = peer.last_error === null;
  setText(find(card, ".last-error bdi"), peer.last_error ?? "");
  const values = measure(peer, current);
  card.querySelectorAll(".chart").forEach((figure, index) => showLegend(figure, CHARTS[index], values));
  setFacts(find(card, ".facts"), {
    Liveness: `${peer.liveness}, ${lastHeard(peer)}`,
    Via: peer.via.join(", ") || null,
    Queued: bytes(peer.queued_bytes),
    "On a relay's disk": peer.via.length > 0 ? count(peer.relayed, "delta") : null,
    "Kept here as relay":
      peer.relay_deltas > 0 ? `${count(peer.relay_deltas, "delta")}, ${bytes(peer.relay_bytes)}` : null,
    "Kept in case of loss":
      peer.kept_bytes > 0 ? `the last ${duration(peer.kept_age_s ?? 0)}, ${bytes(peer.kept_bytes)}` : null,
    "Drain rate": `${count(peer.drain_per_s, "delta")}/s`,
    "Dead letters": whole(peer.dead_letters),
    "Copies here": peer.behind ? "may be behind" : "as announced",
    "Window size": values.window === null ? null : bytes(peer.window_bytes),
    "Next try": peer.retry_in_s === null ? null : `in ${duration(Math.ceil(peer.retry_in_s))}`,
    "May be away": peer.expect_offline_s > 0 ? `for ${duration(peer.expect_offline_s)}` : null,
  });
}

/**
 * @param {Peer} peer
 * @param {number} waiting
 */
function backlog(peer, waiting) {
  if (waiting === 0) return peer.follower_lag_known ? "nothing waiting" : "still counting";
  const atLeast = peer.follower_lag_known ? "" : "at least ";
  return `${atLeast}${count(waiting, "delta")} waiting, oldest ${duration(peer.oldest_age_s)}`;
}
