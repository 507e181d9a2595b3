// Fetches `status.json` again and again for main.js, with never more than one request open. A
// failure is reported like any other outcome, and never ends the polling.

/** @import { Status } from "./status.js" */

/** The time from the end of one request to the start of the next. */
const PAUSE_MS = 2000;
const TIMEOUT_MS = 10_000;
/** An answer that is older than this no longer describes the present. */
export const FRESH_MS = 7000;

/** @typedef {{status: Status} | {failure: string}} Outcome */

/**
 * Calls `report` with the outcome of each request. It never returns.
 * @param {(outcome: Outcome) => void} report
 */
export async function poll(report) {
  for (;;) {
    const outcome = await ask();
    try {
      report(outcome);
    } catch (error) {
      reportError(error);
      report({ failure: "Its answer could not be shown. Reload this page." });
    }
    await pause();
  }
}

/** @returns {Promise<Outcome>} */
async function ask() {
  const signal = AbortSignal.timeout(TIMEOUT_MS);
  // A browser refuses to fetch a relative URL while the page's own holds a password for a proxy.
  const url = new URL("status.json", location.origin + location.pathname);
  try {
    const response = await fetch(url, { cache: "no-store", signal });
    const status = parse(await response.text());
    if (status) return { status };
    return { failure: response.ok ? "What came back is not a status." : `The request got HTTP ${response.status}.` };
  } catch {
    return { failure: signal.aborted ? `Nothing came within ${TIMEOUT_MS / 1000} s.` : "The connection failed." };
  }
}

/**
 * Returns null unless the text is a status. A proxy may answer in the server's place, with
 * anything.
 * @param {string} text
 * @returns {Status | null}
 */
function parse(text) {
  try {
    const body = JSON.parse(text);
    return typeof body.name === "string" && Array.isArray(body.peers) && Array.isArray(body.findings) ? body : null;
  } catch {
    return null;
  }
}

/**
 * Waits before the next request. Timers are slowed in a hidden tab, so the wait also ends when the
 * tab is shown again.
 * @returns {Promise<void>}
 */
function pause() {
  return new Promise((resolve) => {
    const timer = setTimeout(end, PAUSE_MS);
    document.addEventListener("visibilitychange", end);
    function end() {
      clearTimeout(timer);
      document.removeEventListener("visibilitychange", end);
      resolve();
    }
  });
}
