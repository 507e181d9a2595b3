//! The `process_` metrics, under the names that Prometheus's own client libraries use, so that
//! stock dashboards work. They are read from `/proc` at each scrape, so only Linux has them.

#[cfg(not(target_os = "linux"))]
pub(super) fn render() -> String {
    String::new()
}

#[cfg(target_os = "linux")]
pub(super) fn render() -> String {
    use super::gauges::{scrape_of, set};

    let process = metrics_process::collector::collect();
    let gauges = [
        ("process_resident_memory_bytes", "Resident memory.", process.resident_memory_bytes),
        ("process_virtual_memory_bytes", "Virtual memory.", process.virtual_memory_bytes),
        ("process_open_fds", "Open file descriptors.", process.open_fds),
        ("process_max_fds", "The most file descriptors that may be open.", process.max_fds),
        ("process_threads", "Threads.", process.threads),
        (
            "process_start_time_seconds",
            "When the process started, in seconds since 1970.",
            process.start_time_seconds,
        ),
    ];
    let gauges = scrape_of(|| {
        for (name, help, value) in gauges {
            if let Some(value) = value {
                set(name, help, &[], value as f64);
            }
        }
    });
    // The recorder's counters are whole numbers, so the processor time is written out here.
    const CPU: &str = "process_cpu_seconds_total";
    let cpu = |seconds| {
        format!(
            "# HELP {CPU} Processor time, user and system.\n# TYPE {CPU} counter\n{CPU} {seconds}\n"
        )
    };
    gauges + &process.cpu_seconds_total.map(cpu).unwrap_or_default()
}
