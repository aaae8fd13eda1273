// The live view for admins.

import { bar, byId, element, figure, setText, time } from "./dom.js";

const percent = (share) => `${Math.round(100 * share)}%`;
const gibibytes = (bytes) => (Number(bytes) / 2 ** 30).toFixed(1);

export function showStats(stats) {
  byId("server").hidden = false;
  setText(byId("diagnosis"), stats.diagnosis);
  byId("diagnosis").dataset.bottleneck = stats.bottleneck;
  byId("figures").replaceChildren(
    figure("Accepted per second", stats.accepted_per_second.toFixed(2)),
    figure("Finished per second", stats.finished_per_second.toFixed(2)),
    figure("Refused per second", stats.refused_per_second.toFixed(2)),
    figure("Latency p50", time(stats.latency_p50)),
    figure("Latency p99", time(stats.latency_p99)),
    figure("Backlog", time(stats.backlog ?? 0)),
  );
  byId("devices").replaceChildren(...stats.devices.map(device));
  byId("queues").replaceChildren(...stats.classes.map(queue));
}

function device(each) {
  const memory = `${gibibytes(each.memory_used_bytes)} of ${gibibytes(each.memory_total_bytes)} GiB`;
  const facts = [each.models.join(", "), memory];
  if (each.loading) facts.push(`loading ${each.loading}`);
  if (each.paused) facts.push(`${each.paused} paused`);
  return element(
    "div",
    { className: "device" },
    element(
      "div",
      { className: "line" },
      element("strong", {}, each.name),
      element("span", { className: "hint" }, facts.filter(Boolean).join(" · ")),
      element("span", {}, each.ready ? `${percent(each.utilization)} busy` : "down"),
    ),
    bar(each.utilization, `Use of ${each.name}`),
    element("ul", { className: "batch", ariaLabel: "Batch" }, ...each.batch.map(member)),
  );
}

function member(job) {
  const title = `${job.job_id} on ${job.model}`;
  const steps = element("span", {}, `${job.step}/${job.total_steps}`);
  const chip = element("li", { title }, job.priority, steps);
  chip.style.setProperty("--done", percent(job.step / (job.total_steps || 1)));
  return chip;
}

function queue(each) {
  const weight = element("span", { className: "hint", title: "Weight" }, ` ×${each.weight}`);
  const share = [bar(each.share, `Share of ${each.name}`), element("span", {}, percent(each.share))];
  const { queued, running, paused, latency_p50, latency_p99 } = each;
  const numbers = [queued, running, paused, time(latency_p50), time(latency_p99)];
  return element(
    "tr",
    {},
    element("th", { scope: "row" }, each.name, weight),
    element("td", {}, element("div", { className: "share" }, ...share)),
    ...numbers.map((number) => element("td", {}, number)),
  );
}
