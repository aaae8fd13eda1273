const ENDINGS = { succeeded: "Done", cancelled: "Cancelled", failed: "Failed" };
const cable = ActionCable.createConsumer();

function describe(status) {
  if (status.error) return `Failed: ${status.error.message}`;
  if (status.state in ENDINGS) return ENDINGS[status.state];
  if (status.state === "paused") return `Paused at step ${status.step}`;
  if (status.state === "queued") return status.position ? `Number ${status.position} in the queue` : "Queued";
  return status.step ? `Step ${status.step} of ${status.total_steps}` : "Starting";
}

// A status is an event's as_json, or Picture#status. Returns whether the picture has ended.
function draw(card, status) {
  const source = status.image_url ?? status.preview?.data_uri;
  if (source) Object.assign(card.querySelector("img"), { src: source, hidden: false });
  card.querySelector("progress").value = status.state === "succeeded" ? 100 : (status.percent ?? 0);
  card.querySelector(".status").textContent = describe(status);
  card.dataset.state = status.state;
  return (card.querySelector("form").hidden = status.state in ENDINGS);
}

for (const card of document.querySelectorAll("article")) {
  if (draw(card, JSON.parse(card.dataset.status))) continue;

  cable.subscriptions.create(
    { channel: "PictureChannel", id: card.dataset.id },
    {
      connected() {
        this.perform("refresh");
      },
      received(status) {
        // Action Cable can deliver out of order, so a late step must not undo a newer one.
        const stale = status.percent < card.querySelector("progress").value;
        if (!stale && draw(card, status)) this.unsubscribe();
      },
    },
  );
}
