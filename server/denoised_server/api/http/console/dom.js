// Every element is made here, and strings only ever become text nodes, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

// Leaves equal text alone, so that a screen reader does not repeat it and a selection survives.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export const bar = (value, label) => element("progress", { value, ariaLabel: label });

export const figure = (name, value, className = "") =>
  element("div", { className }, element("dt", {}, name), element("dd", {}, value));

export const seconds = (duration) => parseFloat(duration ?? 0);

export function time(duration) {
  if (duration === undefined) return "–";
  const total = seconds(duration);
  if (total < 1) return `${Math.round(total * 1000)} ms`;
  if (total < 60) return `${total.toFixed(1)} s`;
  return `${Math.floor(total / 60)} min ${Math.floor(total % 60)} s`;
}

// JOB_STATE_QUEUED gives "queued", and PHASE_DECODING "decoding".
export const word = (constant) => constant.split("_").at(-1).toLowerCase();

export const sleep = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));
