// Draws one line chart on a peer's card, as SVG, from the samples that history.js keeps. A line
// breaks wherever its value was not known, so that a gap is never drawn as 0.

/** @import { Measure, Sample, Values } from "./history.js" */
import { createSvg, find, forceText, fromTemplate, setAttributes, setChildren, setText } from "./dom.js";
import { UNKNOWN, compact, duration } from "./format.js";
import { KEPT_MS } from "./history.js";

/**
 * @typedef {object} Chart
 * @property {string} title
 * @property {string} unit
 * @property {(value: number) => string} format
 * @property {{measure: Measure, label: string}[]} series
 */

/**
 * The chart's layout, in pixels. The plot lies between the four edges, and the labels outside them.
 */
const BOX = { height: 124, top: 8, bottom: 100, left: 40, rightMargin: 4, labelGap: 7 };
/** The time axis is the shortest of these that holds the history. */
const SPANS_MS = [1, 2, 4, 10, 20].map((minutes) => minutes * 60_000);

/**
 * Names the chart, and gives the present value of each series.
 * @param {Element} figure
 * @param {Chart} chart
 * @param {Values} values
 */
export function showLegend(figure, chart, values) {
  setText(find(figure, "figcaption strong"), chart.title);
  setText(find(figure, ".unit"), chart.unit);
  setChildren(find(figure, ".legend"), chart.series, {
    create: () => fromTemplate("key"),
    update(key, { measure, label }) {
      const value = values[measure];
      setAttributes(key, { "data-measure": measure });
      setText(find(key, "span"), label);
      setText(find(key, "b"), value === null ? UNKNOWN : chart.format(value));
    },
  });
}

/**
 * @param {Element} figure
 * @param {Chart} chart
 * @param {Sample[]} history
 * @param {number} width
 * @param {number} now
 */
export function drawChart(figure, chart, history, width, now) {
  const span = SPANS_MS.find((ms) => now - (history[0]?.at ?? now) <= ms) ?? KEPT_MS;
  const samples = history.filter(({ at }) => at >= now - span && at <= now);
  const known = chart.series.flatMap(({ measure }) => samples.flatMap((sample) => sample[measure] ?? []));
  const highest = Math.max(0, ...known);
  const top = axisTop(highest);
  const right = width - BOX.rightMargin;
  const x = (/** @type {number} */ at) => right - ((now - at) / span) * (right - BOX.left);
  const y = (/** @type {number} */ value) => BOX.bottom - (value / top) * (BOX.bottom - BOX.top);

  const plot = find(figure, ".plot");
  const summary = known.length > 0 ? `at most ${chart.format(highest)}` : "no value is known";
  const description = `${chart.title} over the last ${duration(span / 1000)}: ${summary}`;
  setAttributes(plot, { width, height: BOX.height, "aria-label": description });
  drawAxis(find(plot, ".values"), [0, top / 2, top], (value) => ({
    line: `M${BOX.left} ${y(value)}H${right}`,
    label: known.length > 0 ? compact(value) : "",
    x: BOX.left - BOX.labelGap,
    y: y(value),
  }));
  drawAxis(find(plot, ".times"), [span, span / 2, 0], (ago) => ({
    line: `M${x(now - ago)} ${BOX.bottom}v4`,
    label: ago === 0 ? "now" : `${duration(ago / 1000)} ago`,
    x: x(now - ago),
    y: BOX.bottom + BOX.labelGap,
  }));
  setChildren(find(plot, ".series"), chart.series, {
    create: () => createSvg("path"),
    update: (path, { measure }) => setAttributes(path, { "data-measure": measure, d: trace(samples, measure, x, y) }),
  });
  const nothing = find(plot, ".nothing");
  setAttributes(nothing, { x: (BOX.left + right) / 2, y: y(top * 0.75) });
  forceText(nothing, known.length > 0 ? "" : summary);
}

/**
 * The top of the value axis: a round number, not below `highest`, whose half is round and whole.
 * @param {number} highest
 */
function axisTop(highest) {
  const scale = 10 ** Math.floor(Math.log10(Math.max(highest, 1)));
  const steps = scale === 1 ? [2, 4, 6, 8] : [1, 1.2, 1.6, 2, 3, 4, 6, 8];
  return (steps.find((step) => step * scale >= highest) ?? 10) * scale;
}

/**
 * @param {Element} axis
 * @param {number[]} ticks
 * @param {(tick: number) => {line: string, label: string, x: number, y: number}} place
 */
function drawAxis(axis, ticks, place) {
  setChildren(axis, ticks.map(place), {
    create() {
      const tick = createSvg("g");
      tick.append(createSvg("path"), createSvg("text"));
      return tick;
    },
    update(tick, { line, label, x, y }) {
      setAttributes(find(tick, "path"), { d: line });
      setAttributes(find(tick, "text"), { x, y });
      forceText(find(tick, "text"), label);
    },
  });
}

/**
 * The SVG path of one series. Each piece begins with a line of no length, so that a lone sample
 * shows as a dot.
 * @param {Sample[]} samples
 * @param {Measure} measure
 * @param {(at: number) => number} x
 * @param {(value: number) => number} y
 */
function trace(samples, measure, x, y) {
  let path = "";
  let isDrawing = false;
  for (const sample of samples) {
    const value = sample[measure];
    if (value !== null) {
      const point = `${x(sample.at).toFixed(1)} ${y(value).toFixed(1)}`;
      path += isDrawing && !sample.followsGap ? `L${point}` : `M${point}h0`;
    }
    isDrawing = value !== null;
  }
  return path;
}
