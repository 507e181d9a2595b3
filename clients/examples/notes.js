// Usage: TIDEPOST_TOKEN=... node notes.js http://127.0.0.1:7411/v1/stream/notes@north
// It needs `npm install @durable-streams/client`.
import { DurableStream } from "@durable-streams/client";

const notes = await DurableStream.create({
  url: process.argv[2],
  contentType: "application/json",
  headers: { Authorization: `Bearer ${process.env.TIDEPOST_TOKEN}` },
});
await notes.append(JSON.stringify("high tide"));
await notes.append(JSON.stringify("low tide"));

// With `live: true`, `subscribeJson` gets the records as they commit.
const reading = await notes.stream({ live: false });
console.log(JSON.stringify(await reading.json()));
