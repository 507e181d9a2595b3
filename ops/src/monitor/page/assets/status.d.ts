// What the page reads of `status.json`. docs/monitoring.md gives the meaning of each field.

export interface Status {
  name: string;
  version: string;
  state: "starting" | "ready" | "recovering" | "standby" | "stopped" | "disk_full" | "failed" | "twin";
  error: string | null;
  recovering: { awaited: string[] } | null;
  current: boolean;
  started_at: string | null;
  last_exit: "clean" | "crash" | null;
  paused: boolean;
  inbound: number;
  inbound_age_s: number;
  dead_letters: number;
  free_bytes: number | null;
  relay_deltas: number;
  relay_bytes: number;
  relay_limit_bytes: number;
  refused: Refused[];
  broken_streams: string[];
  findings: Finding[];
  peers: Peer[];
  cluster: Cluster | null;
}

export interface Cluster {
  member: string;
  state: string;
  coordinator: string | null;
  hears_coordinator: boolean;
  epoch: number;
  in_sync: string[];
  waits_for: string[];
  members: Member[];
  journal_bytes: number;
  role_log_error: string | null;
}

export interface Member {
  name: string;
  in_sync: boolean;
  link: "up" | "rebuilding" | "stalled" | "down" | null;
  lag: number | null;
  heard_s: number | null;
}

export interface Finding {
  level: "error" | "warning" | "note";
  peer: string | null;
  what: string;
  next: string;
}

export interface Refused {
  reason: string;
  count: number;
  last: string;
}

export interface Peer {
  name: string;
  link: "up" | "stalled" | "down" | "refused" | "held";
  liveness: "live" | "expired";
  heard_s: number | null;
  route: "direct" | "relay" | "bundle";
  via: string[];
  outbound: number;
  relayed: number;
  relay_deltas: number;
  relay_bytes: number;
  unsettled: number;
  follower_lag: number;
  follower_lag_known: boolean;
  behind: boolean;
  dead_letters: number;
  queued_bytes: number;
  kept_bytes: number;
  kept_age_s: number | null;
  oldest_age_s: number;
  drain_per_s: number;
  in_flight: number;
  window: number;
  window_bytes: number;
  ack_delay_ms: number | null;
  down_for_s: number | null;
  expect_offline_s: number;
  retry_in_s: number | null;
  last_error: string | null;
}
