#!/bin/sh
# Usage: TIDEPOST_TOKEN=... notes.sh http://127.0.0.1:7411/v1/stream/notes@north
set -eu
stream=$1

call() {
    curl --silent --show-error --fail-with-body -H "Authorization: Bearer $TIDEPOST_TOKEN" "$@"
}

call -X PUT -H 'Content-Type: application/json' "$stream"
# With a key it is safe to send again, here or at any other server. Each element is a record.
call -H 'Content-Type: application/json' -H 'Idempotency-Key: tides' -d '["high tide", "low tide"]' "$stream"
call "$stream?offset=-1"
