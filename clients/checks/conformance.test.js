import { runConformanceTests } from "@durable-streams/server-conformance-tests";

// The subscription tests stay off: one of them aims at an address outside this machine.
runConformanceTests({ baseUrl: String(process.env.TIDEPOST_URL), subscriptions: false });
