// Signs in, then keeps the page up to date.

import { call, forgetKey, getKey, setKey } from "./api.js";
import { offerClasses, offerModels, startComposer } from "./composer.js";
import { byId, setText, sleep } from "./dom.js";
import { hasUnfinished, refreshRecent } from "./recent.js";
import { show, startStage } from "./stage.js";
import { showStats } from "./stats.js";

const TICKS_BETWEEN_FULL_UPDATES = 10;
let mayBeAdmin = true;

function showLink(text, state) {
  setText(byId("link"), text);
  byId("link").dataset.state = state;
}

function askForKey(problem) {
  const form = byId("sign-in");
  setText(byId("key-error"), getKey() ? problem : "");
  forgetKey();
  showLink("Signed out", "");
  byId("main").hidden = byId("forget-key").hidden = true;
  form.hidden = false;
  form.elements.key.focus();
}

async function refreshStats() {
  try {
    const stats = await call("GET", "/v1/stats");
    showStats(stats);
    offerClasses(stats.classes.map((each) => each.name));
  } catch (error) {
    if (error.reason !== "NOT_ALLOWED") throw error;
    mayBeAdmin = false;
  }
}

async function update(everything) {
  if (everything) offerModels((await call("GET", "/v1/models")).models);
  if (byId("main").hidden) {
    byId("main").hidden = false;
    byId("forget-key").hidden = !getKey();
    byId("composer").elements.prompt.focus();
  }
  if (everything || hasUnfinished()) await refreshRecent();
  if (mayBeAdmin) await refreshStats();
}

async function keepUpdating() {
  for (let tick = 0; ; await sleep(1000)) {
    if (document.hidden && tick) continue;
    try {
      await update(tick++ % TICKS_BETWEEN_FULL_UPDATES === 0);
      showLink("Connected", "succeeded");
    } catch (error) {
      if (error.reason === "BAD_API_KEY") return askForKey(error.message);
      showLink(error.message, error.reason === "STARTING" ? "queued" : "failed");
      if (error.reason === "NOT_ALLOWED") return;
      tick = 0;
    }
  }
}

byId("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = event.target.elements.key.value.trim();
  if (!/^[!-~]+$/.test(key)) {
    return setText(byId("key-error"), "A key has only ASCII characters, and no spaces.");
  }
  setKey(key);
  location.reload(); // so that nothing of another key's stays on the page
});
byId("forget-key").addEventListener("click", () => {
  forgetKey();
  location.reload();
});

const refreshSoon = () => refreshRecent().catch(() => {}); // `keepUpdating` reports any trouble
startStage(refreshSoon);
startComposer((job) => {
  show(job);
  byId("stage").scrollIntoView({ block: "nearest" });
  refreshSoon();
});
keepUpdating();
