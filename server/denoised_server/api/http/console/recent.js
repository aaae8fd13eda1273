// The console's latest jobs. They come from the server, so a reload loses nothing.

import { call, hasEnded, imageUrl, releaseImages } from "./api.js";
import { USER } from "./composer.js";
import { byId, element, setText, word } from "./dom.js";
import { show, shownId } from "./stage.js";

const COUNT = 8;
const tiles = new Map(); // by job id; kept between updates, so that the focus stays put
let latestAsk = 0;

export const hasUnfinished = () => [...tiles.values()].some(({ job }) => !hasEnded(job));

export async function refreshRecent() {
  const ask = ++latestAsk;
  const { jobs } = await call("GET", `/v1/jobs?user=${USER}&page_size=${COUNT}`);
  if (ask !== latestAsk) return;
  for (const [id, { button }] of tiles) {
    if (jobs.some((job) => job.id === id)) continue;
    button.remove();
    tiles.delete(id);
    if (id !== shownId()) releaseImages(id);
  }
  const list = byId("recent");
  jobs.forEach((job, index) => {
    const { button } = update(job);
    if (list.children[index] !== button) list.insertBefore(button, list.children[index] ?? null);
  });
  byId("no-history").hidden = jobs.length > 0;
  if (!shownId() && jobs.length) show(jobs[0]);
  markShown();
}

function markShown() {
  for (const [id, { button }] of tiles) button.ariaPressed = id === shownId();
}

function update(job) {
  if (!tiles.has(job.id)) {
    const button = element("button", { type: "button", title: job.spec.prompt });
    button.addEventListener("click", () => {
      show(tiles.get(job.id).job);
      markShown();
    });
    tiles.set(job.id, { button });
  }
  const tile = Object.assign(tiles.get(job.id), { job });
  const { button } = tile;
  button.ariaLabel = `${word(job.state)}: ${job.spec.prompt}`;
  if (!button.querySelector("img")) {
    setText(button, word(job.state));
    const fill = (src) => button.replaceChildren(element("img", { src, alt: "" }));
    if (job.images.length) imageUrl(job, 0).then(fill, () => {}); // the next update tries again
  }
  return tile;
}
