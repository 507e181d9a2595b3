// Works out how each peer (another server) is doing, for the map and the cards: a word and an icon
// (its mark) for the link, and a colour (its tone) for how much that matters. It touches no
// element. The server's findings decide whether something is a fault; a link that is down is not
// one by itself.

/** @import { Peer, Status } from "./status.js" */
import { duration } from "./format.js";

/**
 * @typedef {typeof TONES[number]} Tone
 * @typedef {object} Condition
 * @property {Peer} peer
 * @property {Peer["link"] | "away" | "indirect"} link
 * @property {Tone} tone
 * @property {string} mark
 * @property {string} word The condition in short, by which like peers are grouped.
 * @property {string} phrase The word, with how long the condition has lasted.
 */

/** The tones, worst first. */
const TONES = /** @type {const} */ (["error", "warning", "quiet", "ok"]);
const NAMES = new Intl.Collator("en", { numeric: true });

/**
 * The condition of each peer, worst first and then by word and by name.
 * @param {Status} status
 */
export function conditions(status) {
  const rank = (/** @type {Condition} */ { tone }) => TONES.indexOf(tone);
  return status.peers
    .map((peer) => condition(peer, status))
    .sort((a, b) => rank(a) - rank(b) || NAMES.compare(a.word, b.word) || NAMES.compare(a.peer.name, b.peer.name));
}

/**
 * Whether the server's data is open. A server that is starting or has stopped lists no peers, and
 * its counts mean nothing.
 * @param {Status} status
 */
export function isOpen({ state }) {
  return state !== "starting" && state !== "stopped";
}

/**
 * Whether the peer has no link and needs none, being reached through a relay or by files.
 * @param {Peer} peer
 */
export function isIndirect({ link, route }) {
  return link === "down" && route !== "direct";
}

/** @param {Peer} peer */
export function lastHeard({ liveness, heard_s }) {
  if (heard_s === null) return "not heard yet";
  return liveness === "live" ? `heard ${duration(heard_s)} ago` : `not heard for ${duration(heard_s)} or more`;
}

/** @param {Tone} tone */
export function isSick(tone) {
  return tone === "error" || tone === "warning";
}

/**
 * @param {Peer} peer
 * @param {Status} status
 * @returns {Condition}
 */
function condition(peer, status) {
  const worst = status.findings.find((finding) => finding.peer === peer.name)?.level;
  const isTroubled = worst === "error" || worst === "warning";
  if (isIndirect(peer)) {
    const word = peer.via.length > 0 ? `via ${peer.via.join(", ")}` : `by ${peer.route}`;
    const tone = isTroubled ? worst : peer.liveness === "live" && status.current ? "ok" : "quiet";
    const mark = isTroubled ? "warning" : "indirect";
    return { peer, link: "indirect", tone, mark, word, phrase: `${word}, ${lastHeard(peer)}` };
  }
  const isExpected = peer.down_for_s !== null && peer.down_for_s < peer.expect_offline_s;
  const isAway = peer.link === "down" && isExpected && !isTroubled;
  const link = isAway ? "away" : peer.link;
  const tone = isTroubled ? worst : link === "up" && status.current ? "ok" : "quiet";
  const needsAttention = link === "up" && isTroubled;
  const word = needsAttention ? "up, needs attention" : isAway ? "away as expected" : link;
  const lasted = peer.down_for_s !== null && link !== "held" ? ` for ${duration(peer.down_for_s)}` : "";
  const mark = needsAttention || link === "stalled" ? "warning" : link;
  return { peer, link, tone, mark, word, phrase: word + lasted };
}
