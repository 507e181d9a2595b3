//! Converts between the protocol's timestamps, which are milliseconds since 1970, and the RFC 3339
//! times of the API. Neither direction can fail: a time out of range is clamped.

use tidepost_wire::Timestamp;

/// Writes a time as RFC 3339, in UTC. Another server's clock may say anything, so a time that is
/// too late to write becomes the latest that can be.
pub(crate) fn time_text(Timestamp(ms): Timestamp) -> String {
    let time = i64::try_from(ms).ok().and_then(|ms| jiff::Timestamp::from_millisecond(ms).ok());
    format!("{:.3}", time.unwrap_or(jiff::Timestamp::MAX))
}

/// Converts a time that a client gave. A time before 1970 becomes the start of 1970.
pub(crate) fn timestamp_of(time: jiff::Timestamp) -> Timestamp {
    Timestamp(time.as_millisecond().max(0) as u64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_out_of_range_is_clamped() {
        assert_eq!(time_text(Timestamp(1500)), "1970-01-01T00:00:01.500Z");
        assert!(time_text(Timestamp(u64::MAX)).starts_with("9999-12-"));
        assert_eq!(timestamp_of("1970-01-01T00:00:01.5Z".parse().unwrap()), Timestamp(1500));
        assert_eq!(timestamp_of("1969-07-20T20:17:00Z".parse().unwrap()), Timestamp(0));
    }
}
