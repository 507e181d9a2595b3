// The JavaScript clients with their default settings.
//   read URL           prints the number of records that one read gives.
//   produce URL COUNT  appends that many numbers, each as a write of its own, and prints the number of errors.
//   listen URL         prints the records that a browser's EventSource is given, until it stops by itself.
/* global EventSource */
import { DurableStream, IdempotentProducer, stream } from "@durable-streams/client";

const [action, url, count] = process.argv.slice(2);
const headers = { Authorization: `Bearer ${process.env.TIDEPOST_TOKEN}` };

if (action === "read") {
  const reading = await stream({ url, headers, live: false });
  console.log((await reading.json()).length);
} else if (action === "produce") {
  let errors = 0;
  const handle = new DurableStream({ url, headers, contentType: "application/json" });
  const producer = new IdempotentProducer(handle, "till", { onError: () => (errors += 1) });
  // It goes on with further numbers for each line on standard input.
  let next = 0;
  const produce = async () => {
    for (const end = next + Number(count); next < end; next += 1) {
      producer.append(String(next));
      await producer.flush();
    }
    console.log(errors);
  };
  await produce();
  for await (const line of process.stdin) {
    if (line.length > 0) await produce();
  }
} else {
  const events = new EventSource(`${url}?offset=-1&live=sse`);
  events.addEventListener("data", (event) => console.log(/** @type {MessageEvent} */ (event).data));
  // Node.js would not wait for the next attempt to connect.
  const timer = setInterval(() => events.readyState === EventSource.CLOSED && clearInterval(timer), 50);
}
