// `write URL` appends the JSON lines on standard input. `tail URL MODE COUNT` prints "live", then that many records.
import { readFileSync } from "node:fs";
import { DurableStream, IdempotentProducer, stream } from "@durable-streams/client";

const [action, url, mode, count] = process.argv.slice(2);
const headers = { Authorization: `Bearer ${process.env.TIDEPOST_TOKEN}` };

if (action === "write") {
  const handle = new DurableStream({ url, headers, contentType: "application/json" });
  const onError = (/** @type {Error} */ error) => {
    console.error(error);
    process.exitCode = 1;
  };
  const producer = new IdempotentProducer(handle, "editor", { maxBatchBytes: 32768, onError });
  for (const line of readFileSync(0, "utf8").trimEnd().split("\n")) {
    producer.append(line);
  }
  await producer.flush();
} else {
  const reading = await stream({ url, headers, live: mode === "sse" ? "sse" : "long-poll" });
  let left = Number(count);
  console.log("live");
  const stop = reading.subscribeJson(({ items }) => {
    process.stdout.write(items.map((item) => `${JSON.stringify(item)}\n`).join(""));
    left -= items.length;
    if (left <= 0) stop();
  });
}
