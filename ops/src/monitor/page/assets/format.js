// Formats numbers, sizes and times for the status page. The language is fixed, so that the page
// reads the same in every browser; times are in the browser's zone.

export const UNKNOWN = "unknown";

const WHOLE = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const ROUGH = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const COMPACT = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const BYTE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

export const whole = WHOLE.format;
export const compact = COMPACT.format;

/** @param {number} ms */
export function milliseconds(ms) {
  return `${ROUGH.format(ms)} ms`;
}

/**
 * @param {number} number
 * @param {string} noun
 */
export function count(number, noun) {
  return `${whole(number)} ${noun}${number === 1 ? "" : "s"}`;
}

/** @param {number} number */
export function bytes(number) {
  const power = Math.min(Math.floor(Math.log2(Math.max(number, 1)) / 10), BYTE_UNITS.length - 1);
  return `${ROUGH.format(number / 1024 ** power)} ${BYTE_UNITS[power]}`;
}

/**
 * Writes a duration in its two largest units, as in "3d 4h".
 * @param {number} seconds
 */
export function duration(seconds) {
  const s = Math.max(0, Math.floor(seconds));
  const parts = [
    `${Math.floor(s / 86400)}d`,
    `${Math.floor(s / 3600) % 24}h`,
    `${Math.floor(s / 60) % 60}m`,
    `${s % 60}s`,
  ];
  const isSome = (/** @type {string} */ part) => !part.startsWith("0");
  const first = parts.findIndex(isSome);
  return first < 0
    ? "0s"
    : parts
        .slice(first, first + 2)
        .filter(isSome)
        .join(" ");
}

/** @param {number} ms since 1970 */
export function timeOfDay(ms) {
  return new Date(ms).toLocaleTimeString("en-GB");
}

/** @param {string} time in RFC 3339 */
export function dateAndTime(time) {
  return new Date(time).toLocaleString("en-GB", {
    day: "numeric",
    month: "short",
    hour: "2-digit",
    minute: "2-digit",
    timeZoneName: "short",
  });
}
