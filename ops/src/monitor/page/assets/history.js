// Keeps the recent samples of each peer for the status page's charts. The server keeps no history,
// so this is only what the tab has seen, bounded in age and in number. A value that was not known
// is null, never 0.

/** @import { Peer, Status } from "./status.js" */
import { FRESH_MS } from "./poll.js";

/** The age at which a sample is dropped. */
export const KEPT_MS = 30 * 60_000;
/** The most samples of one peer. */
const KEPT_SAMPLES = 1000;

/**
 * @typedef {"outbound" | "unsettled" | "lag" | "ack" | "window" | "inFlight"} Measure
 * @typedef {Record<Measure, number | null>} Values
 * @typedef {Values & {at: number, followsGap: boolean}} Sample
 */

/**
 * The values to chart for a peer. `current` is false if the status has only last known counts.
 * @param {Peer} peer
 * @param {boolean} current
 * @returns {Values}
 */
export function measure(peer, current) {
  const connected = current && peer.window > 0;
  return {
    outbound: current ? peer.outbound : null,
    unsettled: current ? peer.unsettled : null,
    lag: current && peer.follower_lag_known ? peer.follower_lag : null,
    ack: current ? peer.ack_delay_ms : null,
    window: connected ? peer.window : null,
    inFlight: connected ? peer.in_flight : null,
  };
}

export class PeerHistory {
  /** @type {Map<string, Sample[]>} */
  #samples = new Map();
  /** @type {number | null} The time of the last answer, unless a request has failed since. */
  #unbrokenAt = null;

  /**
   * @param {Status} status
   * @param {number} at
   */
  record(status, at) {
    this.#forget(at);
    for (const peer of status.peers) {
      const samples = this.of(peer.name);
      const last = samples.at(-1);
      const followsGap = !last || last.at !== this.#unbrokenAt || at - last.at > FRESH_MS;
      samples.push({ ...measure(peer, status.current), at, followsGap });
      this.#samples.set(peer.name, samples);
    }
    this.#unbrokenAt = at;
  }

  recordFailure() {
    this.#unbrokenAt = null;
  }

  /** @param {string} name */
  of(name) {
    return this.#samples.get(name) ?? [];
  }

  /**
   * Drops what is too old, and what lies ahead because the clock was set back.
   * @param {number} now
   */
  #forget(now) {
    for (const [name, samples] of this.#samples) {
      const kept = samples.filter(({ at }) => at > now - KEPT_MS && at <= now).slice(1 - KEPT_SAMPLES);
      if (kept.length > 0) this.#samples.set(name, kept);
      else this.#samples.delete(name);
    }
  }
}
