// Draws the status page's list of findings, worst first. A finding is the server's own account of
// something that is wrong, with the command to type next. Commands are set apart so that they can
// be copied.

/** @import { Finding, Status } from "./status.js" */
import { find, forceText, fromTemplate, holdsSelection, setAttributes, setChildren, setLook, setText } from "./dom.js";
import { whole } from "./format.js";
import { peerAnchor } from "./peers.js";

/**
 * The number of findings shown at first. The rest are behind a button, so that the peers stay
 * within reach.
 */
const SHOWN_AT_FIRST = 5;
const LOOKS = {
  error: { tone: "error", mark: "down" },
  warning: { tone: "warning", mark: "warning" },
  note: { tone: "quiet", mark: "note" },
};

const section = find(document, "#findings");
const list = find(section, "ol");
const more = find(section, "button");
let showsAll = false;

more.addEventListener("click", () => {
  showsAll = !showsAll;
  fold();
});

/** @param {Status} status */
export function showFindings({ findings, peers }) {
  const known = new Set(peers.map((peer) => peer.name));
  section.hidden = findings.length === 0;
  setChildren(list, findings, {
    // A finding's text changes as time passes, but its commands do not, so they identify it.
    key: ({ peer, next }) => JSON.stringify([peer, parts(next).filter((part) => part.isCommand)]),
    create: () => fromTemplate("finding"),
    update: (item, finding) => update(item, finding, known),
  });
  fold();
}

function fold() {
  const items = [...list.children];
  items.forEach((item, index) => {
    item.toggleAttribute("hidden", !showsAll && index >= SHOWN_AT_FIRST && !holdsSelection(item));
  });
  more.hidden = items.length <= SHOWN_AT_FIRST;
  setAttributes(more, { "aria-expanded": String(showsAll) });
  forceText(more, showsAll ? "Show only the worst" : `Show ${whole(items.length - SHOWN_AT_FIRST)} more`);
}

/**
 * @param {HTMLElement} item
 * @param {Finding} finding
 * @param {Set<string>} known The peers that there are to link to.
 */
function update(item, { level, peer, what, next }, known) {
  setLook(item, LOOKS[level]);
  forceText(find(item, ".level"), level);
  const link = find(item, "a");
  if (peer !== null && known.has(peer)) setAttributes(link, { href: `#${peerAnchor(peer)}` });
  else link.removeAttribute("href");
  setText(find(link, "bdi"), peer ?? "");
  setText(find(item, ".what bdi"), what);
  setChildren(find(item, ".next"), parts(next), {
    key: ({ isCommand }) => String(isCommand),
    create: ({ isCommand }) => document.createElement(isCommand ? "code" : "span"),
    update: (element, { text }) => setText(element, text),
  });
}

/**
 * Splits a sentence into text and commands, which stand between backticks. A lone backtick is text.
 * @param {string} sentence
 */
function parts(sentence) {
  return sentence
    .split(/`([^`]+)`/)
    .map((text, index) => ({ text, isCommand: index % 2 === 1 }))
    .filter(({ text }) => text !== "");
}
