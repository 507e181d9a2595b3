// Draws the status page's map: this server, with a line to each of its peers. When there are too
// many for a line each, peers in the same condition share one. The code calls such a group a
// bundle; it has nothing to do with the files of that name.

/** @import { Condition } from "./condition.js" */
/** @import { Status } from "./status.js" */
import { isOpen } from "./condition.js";
import { createSvg, find, forceText, fromTemplate, setAttributes, setChildren, setLook, setText } from "./dom.js";
import { count } from "./format.js";
import { peerAnchor } from "./peers.js";

/** Peers are grouped while the map would have more lines than this. */
const MOST_LINES = 8;

/**
 * @param {Status} status
 * @param {Condition[]} conditions
 */
export function showMap(status, conditions) {
  const map = find(document, ".map");
  const bundles = bundle(conditions);
  setText(find(map, ".hub bdi"), status.name);
  find(map, "#unknown-peers").hidden = isOpen(status);
  find(map, "#no-peers").hidden = !isOpen(status) || bundles.length > 0;
  setChildren(find(map, "ul"), bundles, {
    key: ([first]) => first.peer.name,
    create: () => fromTemplate("node"),
    update: updateNode,
  });
  setChildren(find(map, ".lines"), [...bundles.entries()], {
    create: () => createSvg("path"),
    update(line, [row, members]) {
      const y = (100 * (row + 0.5)) / bundles.length;
      const { tone, link } = members[0];
      const d = `M0 50C55 50 45 ${y} 100 ${y}`;
      setAttributes(line, { d, "data-tone": tone, "data-link": link, class: members.length > 1 ? "bundle" : "" });
    },
  });
}

/**
 * Returns the peers for each line. The largest groups of like peers are joined first, until the
 * lines are few enough.
 * @param {Condition[]} conditions
 */
function bundle(conditions) {
  /** @type {Map<string, Condition[]>} */
  const alike = new Map();
  for (const condition of conditions) {
    const kind = `${condition.tone} ${condition.word}`;
    alike.set(kind, [...(alike.get(kind) ?? []), condition]);
  }
  const groups = [...alike.values()];
  const joined = new Set();
  let lines = conditions.length;
  for (const group of [...groups].reverse().sort((a, b) => b.length - a.length)) {
    if (lines <= MOST_LINES) break;
    joined.add(group);
    lines -= group.length - 1;
  }
  return groups.flatMap((group) => (joined.has(group) ? [group] : group.map((condition) => [condition])));
}

/**
 * @param {HTMLElement} item
 * @param {Condition[]} members
 */
function updateNode(item, members) {
  const [first] = members;
  const isBundle = members.length > 1;
  const label = isBundle ? count(members.length, "peer") : first.peer.name;
  const node = find(item, "a");
  setLook(node, first);
  setAttributes(node, { href: `#${peerAnchor(first.peer.name)}`, title: label });
  node.classList.toggle("bundle", isBundle);
  setText(find(node, "bdi"), label);
  forceText(find(node, "small"), isBundle ? first.word : first.phrase);
}
