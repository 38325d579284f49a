// The operator's view: the cluster's counts, plots, models, workers and tenants.

import { $, element, setChildren, setText } from "./dom.js";
import { count, duration, NONE, number, sentence, share, total } from "./format.js";
import { plot } from "./plot.js";
import { latestOf, overWindow, quantileOf, tokensPerSecond } from "./series.js";
import { server } from "./status.js";
import { table } from "./table.js";

const TONES = { ready: "good", loading: "warn", cold: "", failed: "bad", down: "bad" };
const COUNTS = {
  open_requests: "Open requests",
  queued_requests: "Queued",
  migrations: "Migrated",
  refusals: "Refused for overload",
};

const isLive = () => server.link === "live";
const listed = (...parts) => parts.filter(Boolean).join(" · ");
const gauge = (used, most) => ({ text: `${number(used)} / ${number(most)}`, fill: used / most });
const stateCell = (text, tone, note) =>
  isLive() ? { text, tone, note } : { text: `was ${text}`, tone: "", note };

function breakdown(counts) {
  const some = Object.entries(counts).filter(([, value]) => value);
  return listed(...some.map(([name, value]) => `${name} ${number(value)}`));
}

const quantiles = (name) => [
  ["p50", quantileOf(name, 0.5)],
  ["p95", quantileOf(name, 0.95)],
];
const plots = [
  plot("throughput", "Tokens per second", [["now", tokensPerSecond]], latestOf),
  plot("first-token", "First token, ms", quantiles("first_token"), overWindow),
  plot("between-tokens", "Between tokens, ms", quantiles("between_tokens"), overWindow),
];
$("plots").append(...plots);

const showModels = table(
  $("models"),
  {
    Model: (model) => ({
      text: model.name,
      note: listed(
        model.aliases.length && `also ${model.aliases.join(", ")}`,
        model.adapters.length && `adapters: ${model.adapters.map(({ name }) => name).join(", ")}`,
      ),
    }),
    State: (model) => {
      const isIdle = model.state === "ready" && model.idle_seconds >= 1;
      const idle = isIdle && `idle for ${duration(model.idle_seconds)}`;
      const note = listed(model.problem, model.is_on_demand && "on demand", idle);
      return stateCell(model.state, TONES[model.state] ?? "", note);
    },
    Task: (model) => ({
      text: model.task,
      note: listed(
        model.takes_images && "takes images",
        model.dimensions && count(model.dimensions, "dimension"),
      ),
    }),
    Workers: (model) => number(model.workers),
    Context: (model) => number(model.max_model_len || null),
    Open: (model) => number(model.open_calls),
    Queued: (model) => number(model.queued_requests),
    Tokens: (model) =>
      model.task === "generate"
        ? number(model.generated_tokens)
        : { text: number(model.embedded_tokens), note: count(model.embedded_inputs, "input") },
  },
  "There is no model.",
);

const showWorkers = table(
  $("workers"),
  {
    Worker: (worker) => worker.name,
    State: workerState,
    Model: (worker) => worker.model,
    Device: ({ device, kernels }) => ({ text: device, note: kernels && `kernels: ${kernels}` }),
    Requests: (worker) => gauge(worker.requests, worker.max_seqs),
    "KV tokens": (worker) => gauge(worker.kv_tokens_used, worker.kv_tokens),
    "Cache hits": ({ cached_tokens, prefilled_tokens }) => {
      const cached = total(Object.values(cached_tokens));
      return { text: share(cached, cached + prefilled_tokens), note: breakdown(cached_tokens) };
    },
    "Drafts kept": (worker) => share(worker.accepted_tokens, worker.drafted_tokens),
    Generated: (worker) => number(worker.generated_tokens),
  },
  "No worker has joined. The command “tokenloom worker MODEL” starts one.",
);

function workerState(worker) {
  const ailment = worker.ailment || (worker.is_stalled && "stalled");
  if (ailment) return stateCell(ailment, "bad", worker.is_set_aside && "set aside");
  if (worker.is_leaving) return stateCell("leaving", "warn");
  return worker.is_outdated ? stateCell("outdated", "warn") : stateCell("well", "good");
}

const used = (tenant, name) => total(tenant.usage.map((usage) => usage[name]));

const showTenants = table(
  $("tenants"),
  {
    Tenant: ({ name, models }) => ({
      text: name || "(no key)",
      note: models && `may use ${models.join(", ") || "no model"}`,
    }),
    Weight: (tenant) => String(tenant.weight),
    Open: ({ open_requests: open, max_open_requests: most }) =>
      most == null ? number(open) : gauge(open, most),
    "Tokens left": ({ remaining_tokens: left, tokens_per_minute: most }) =>
      most == null ? "no limit" : { ...gauge(left, most), note: "a minute" },
    Requests: (tenant) => ({
      text: number(used(tenant, "requests")),
      note: breakdown({ failed: used(tenant, "failures") }),
    }),
    Prompt: (tenant) => {
      const [prompt, cached] = [used(tenant, "prompt_tokens"), used(tenant, "cached_tokens")];
      return { text: number(prompt), note: cached && `${share(cached, prompt)} cached` };
    },
    Generated: (tenant) => {
      const byModel = tenant.usage.map((usage) => [usage.model, usage.generated_tokens]);
      const note = byModel.length > 1 && breakdown(Object.fromEntries(byModel));
      return { text: number(used(tenant, "generated_tokens")), note };
    },
    Refused: ({ refusals }) => ({
      text: number(total(Object.values(refusals))),
      note: breakdown(refusals),
    }),
  },
  "No tenant has been seen yet.",
);

export function drawCluster() {
  const { status } = server;
  setText($("stale-notice"), staleNotice());
  $("figures").hidden = !status;
  if (!status) return;
  $("figures").classList.toggle("stale", !isLive());
  const problem = status.reload_problem;
  setText($("reload-notice"), problem ? `The latest reload changed nothing: ${problem}` : "");
  setChildren(
    $("counts"),
    Object.keys(COUNTS),
    (name) => name,
    (name) => element("div", { className: "card" }, element("dt", {}, COUNTS[name]), element("dd")),
    (card, name) => setText(card.lastChild, isLive() ? number(status[name]) : NONE),
  );
  for (const each of plots) each.draw(isLive());
  showModels(status.models);
  $("workers").hidden = !status.is_operator;
  showWorkers(status.workers);
  showTenants(status.tenants);
}

function staleNotice() {
  const { status, heardAt, problem } = server;
  if (!problem) return "";
  if (!status) return sentence(problem);
  const time = new Date(heardAt).toLocaleTimeString();
  const age = duration(Math.max(0, Date.now() - heardAt) / 1000);
  return `${sentence(problem)} These figures are stale: they are from ${time}, ${age} ago.`;
}
