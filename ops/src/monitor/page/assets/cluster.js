// Draws the status page's section on the cluster, if this server is a member of one: which member
// is the coordinator (the one that serves), and whether each is in sync (has all that was
// acknowledged).

/** @import { Cluster, Member, Status } from "./status.js" */
import { find, fromTemplate, setChildren, setFacts, setLook, setText } from "./dom.js";
import { UNKNOWN, bytes, count, duration, whole } from "./format.js";

/** @param {Status} status */
export function showCluster({ cluster }) {
  const section = find(document, "#cluster");
  section.hidden = !cluster;
  if (!cluster) return;
  const isRead = cluster.members.length > 0;
  setFacts(find(section, "dl"), {
    "This member": `${cluster.member}, ${cluster.state.replaceAll("_", " ")}`,
    Coordinator: cluster.coordinator ?? "none",
    Epoch: String(cluster.epoch),
    "In sync": isRead ? `${whole(cluster.in_sync.length)} of ${count(cluster.members.length, "member")}` : UNKNOWN,
    Journal: bytes(cluster.journal_bytes),
    "Role log": cluster.role_log_error === null ? "answers" : "out of reach",
  });
  setChildren(find(section, "ul"), cluster.members, {
    key: ({ name }) => name,
    create: () => fromTemplate("member"),
    update(item, member) {
      setLook(item, look(member, cluster));
      setText(find(item, "bdi"), member.name);
      setText(find(item, ".state"), standing(member, cluster));
      setText(find(item, ".progress"), progress(member));
    },
  });
}

/**
 * The colour and the icon of a member.
 * @param {Member} member
 * @param {Cluster} cluster
 */
function look({ name, in_sync, link }, { waits_for }) {
  if (waits_for.includes(name)) return { tone: "error", mark: "down" };
  if (in_sync) return { tone: "ok", mark: "up" };
  const isOnItsWay = link === "up" || link === "rebuilding";
  return isOnItsWay ? { tone: "quiet", mark: "waiting" } : { tone: "warning", mark: "warning" };
}

/**
 * @param {Member} member
 * @param {Cluster} cluster
 */
function standing({ name, in_sync }, { coordinator, waits_for }) {
  if (waits_for.includes(name)) return "writes wait for it";
  if (name === coordinator) return "coordinator";
  return in_sync ? "in sync" : "not in sync";
}

/**
 * Describes a member's link and lag. Only the coordinator knows them, so elsewhere this is empty.
 * @param {Member} member
 */
function progress({ link, lag, heard_s }) {
  if (link === null) return "";
  const silence = link !== "up" && heard_s !== null && `heard ${duration(heard_s)} ago`;
  return [link, lag !== null && `lag ${whole(lag)}`, silence].filter(Boolean).join(", ");
}
