// The last minute's rates and latencies, worked out from the counters of successive statuses.

import { total } from "./format.js";
import { server, STALE_MS, watchServer } from "./status.js";

export const WINDOW_MS = 60_000;
const SMOOTHING = 3; // steps that each point covers
const LATENCIES = ["first_token", "between_tokens"];

let runs = []; // each is the steps of a stretch without an outage
let gaps = []; // each is the start and the end of an outage that is over
let previous = null;
let hasFailed = false; // since the previous status

watchServer(() => {
  if (!server.status) [runs, gaps, previous] = [[], [], null]; // the next key may see other models
  if (server.link !== "live") hasFailed = true;
  else if (previous?.time !== server.heardAt) record(server.heardAt, server.status.models);
});

function record(time, models) {
  if (previous && !hasFailed && time > previous.time && time - previous.time <= STALE_MS) {
    runs.at(-1).push(stepBetween(previous, { time, models }));
  } else {
    runs = [...runs.filter((run) => run.length), []];
    if (previous) gaps.push([previous.time, time]);
  }
  [previous, hasFailed] = [{ time, models }, false];
  gaps = gaps.filter(([, end]) => end > time - WINDOW_MS);
  runs = runs.map((run) => run.filter((step) => step.time > time - WINDOW_MS));
}

function stepBetween(before, after) {
  // Counters start again on another router.
  const pairs = after.models
    .map((model) => [before.models.find(({ name }) => name === model.name), model])
    .filter(([old, model]) => old && model.generated_tokens >= old.generated_tokens);
  const added = (of) => Math.max(0, total(pairs.map(([old, model]) => of(model) - of(old))));
  const step = { time: after.time, start: before.time };
  step.tokens = added((model) => model.generated_tokens);
  for (const name of LATENCIES) {
    const { bounds = [], counts = [] } = pairs[0]?.[1].latencies[name] ?? {};
    const inBucket = (_, bucket) => added((model) => model.latencies[name].counts[bucket]);
    step[name] = { bounds, counts: counts.map(inBucket) };
  }
  return step;
}

/** A measure takes steps and returns a value, or null if they have none. */
export function tokensPerSecond(steps) {
  const milliseconds = total(steps.map((step) => step.time - step.start));
  return milliseconds ? (1000 * total(steps.map((step) => step.tokens))) / milliseconds : null;
}

/** Makes the measure of a latency's quantile, in milliseconds. */
export const quantileOf = (name, part) => (steps) => {
  const histograms = steps.map((step) => step[name]).filter(({ counts }) => counts.length);
  if (!histograms.length) return null;
  const [{ bounds, counts: first }] = histograms;
  const counts = first.map((_, bucket) => total(histograms.map((each) => each.counts[bucket])));
  let left = part * total(counts);
  for (const [bucket, count] of counts.entries()) {
    const low = bounds[bucket - 1] ?? 0;
    const high = bounds[bucket] ?? low;
    if (count && left <= count) return 1000 * (low + ((high - low) * left) / count);
    left -= count;
  }
  return null;
};

/** Returns each run's points as {time, value}, without those that are too old. */
export function pointsOf(measure, now) {
  return runs.map((run) =>
    run
      .map(({ time }, index) => {
        const value = measure(run.slice(Math.max(0, index + 1 - SMOOTHING), index + 1));
        return { time, value };
      })
      .filter(({ time }) => time > now - WINDOW_MS),
  );
}

/** Returns the start and the end of each time without figures. */
export const gapsUntil = (now) => (previous && hasFailed ? [...gaps, [previous.time, now]] : gaps);

export const latestOf = (measure) => measure(runs.at(-1)?.slice(-SMOOTHING) ?? []);
export const overWindow = (measure) => measure(runs.flat());
