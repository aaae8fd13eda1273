// Paths are relative, so that the console also works under a proxy's prefix.

const KEY = "denoised-key";

export const getKey = () => sessionStorage.getItem(KEY);
export const setKey = (key) => sessionStorage.setItem(KEY, key);
export const forgetKey = () => sessionStorage.removeItem(KEY);

export const hasEnded = (job) => "finish_time" in job;

async function send(method, path, body) {
  const headers = {};
  if (getKey()) headers.authorization = `Bearer ${getKey()}`;
  if (body) headers["content-type"] = "application/json";
  let response;
  try {
    response = await fetch(`.${path}`, { method, headers, body: body && JSON.stringify(body) });
  } catch {
    throw Object.assign(new Error("The server cannot be reached."), { retryable: true });
  }
  if (response.ok) return response;
  const fromProxy = { message: `The answer was HTTP ${response.status}.`, retryable: true };
  const { error } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(), error ?? fromProxy);
}

export const call = async (method, path, body) => (await send(method, path, body)).json();

const images = new Map();
let lastDownload = Promise.resolve();

// An address for an <img>. Downloads take turns, because each counts as one of the key's streams.
export function imageUrl(job, index) {
  const path = `/v1/jobs/${job.id}/images/${index}`;
  if (!images.has(path)) {
    const url = lastDownload.then(async () =>
      URL.createObjectURL(await (await send("GET", path)).blob()),
    );
    images.set(path, url);
    lastDownload = url.catch(() => images.delete(path));
  }
  return images.get(path);
}

export function releaseImages(jobId) {
  for (const [path, url] of images) {
    if (!path.includes(jobId)) continue;
    images.delete(path);
    url.then(URL.revokeObjectURL, () => {});
  }
}
