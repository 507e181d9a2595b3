//! The `scale` benchmark: how costs grow with a backlog, with followers and with streams, and what
//! an idle server costs.
//!
//! Each workload runs on real servers on loopback, at a small size and at its full size. The table
//! gives the median of the rounds for both sizes. A missed target is only marked there. `growth`
//! and `bystanders` have the workloads, and `figure` what they return.
//!
//! A stream's *host* is the server that orders its writes, and a *follower* is a peer that keeps a
//! copy. A write's *origin* is the server that took it from the client, and queues it until the
//! host has it.

mod bystanders;
mod figure;
mod growth;

use std::path::Path;

use clap::builder::PossibleValuesParser;

use self::figure::{Figure, Round, Target};
use crate::base::report::{median, rounded, table, verdict};

/// The arguments of `scale`.
#[derive(clap::Args)]
pub(crate) struct Options {
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// Run only these works
    #[arg(long, value_delimiter = ',', value_parser = PossibleValuesParser::new(WORKS.map(|work| work.id)))]
    only: Vec<String>,
}

/// One workload.
struct Work {
    /// The name that `--only` takes.
    id: &'static str,
    name: &'static str,
    /// The small size and the full size, in records, peers, streams or relays.
    sizes: [usize; 2],
    /// The sizes with `--tiny`.
    tiny_sizes: [usize; 2],
    /// Runs one round. Every round must give the same figures in the
    /// same order, since they are matched by position.
    run: fn(Round<'_>) -> Vec<Figure>,
}

const WORKS: [Work; 8] = [
    Work {
        id: "backlog",
        name: "Records queued",
        sizes: [1_000_000, 10_000_000],
        tiny_sizes: [2_000, 20_000],
        run: growth::backlog,
    },
    Work {
        id: "followers",
        name: "Followers",
        sizes: [10, 100],
        tiny_sizes: [1, 10],
        run: growth::followers,
    },
    Work {
        id: "streams",
        name: "Streams, ten changed",
        sizes: [10_000, 100_000],
        tiny_sizes: [20, 200],
        run: growth::streams,
    },
    Work {
        id: "idle",
        name: "Peers of an idle server",
        sizes: [1, 10],
        tiny_sizes: [1, 2],
        run: growth::idle,
    },
    Work {
        id: "spread",
        name: "Streams that share the appends",
        sizes: [1, 10_000],
        tiny_sizes: [1, 20],
        run: bystanders::spread,
    },
    Work {
        id: "hub",
        name: "Idle peers of a hub",
        sizes: [0, 600],
        tiny_sizes: [0, 2],
        run: bystanders::hub,
    },
    Work {
        id: "relay",
        name: "Idle sites of a relay",
        sizes: [0, 100],
        tiny_sizes: [0, 2],
        run: bystanders::relay,
    },
    Work {
        id: "relayed",
        name: "Relays on the way",
        sizes: [0, 1],
        tiny_sizes: [0, 1],
        run: bystanders::relayed,
    },
];

/// Runs the chosen workloads, and prints a table for each.
pub(crate) fn run(program: &Path, options: &Options, is_tiny: bool) {
    for work in WORKS
        .iter()
        .filter(|work| options.only.is_empty() || options.only.iter().any(|id| id == work.id))
    {
        let (sizes, rounds) =
            if is_tiny { (work.tiny_sizes, 1) } else { (work.sizes, options.rounds) };
        let rounds: Vec<_> = (0..rounds)
            .map(|_| sizes.map(|size| (work.run)(Round { program, size, is_tiny })))
            .collect();
        let rows = rounds[0][0].iter().enumerate().map(|(n, &Figure { name, target, .. })| {
            let [small, full] = [0, 1]
                .map(|size| median(rounds.iter().map(|round| round[size][n].value).collect()));
            let (target, is_met) = match target {
                Target::Free => (String::new(), None),
                Target::Under(limit) => (format!("under {limit}"), Some(full < limit)),
                Target::Zero => ("0".into(), Some(full == 0.0)),
                Target::AtLeastTimes(times) => {
                    (format!("at least {times} times"), Some(full >= times * small))
                }
                Target::AtMostTimes(times) => {
                    (format!("at most {times} times"), Some(full <= times * small))
                }
            };
            vec![
                name.into(),
                rounded(small),
                rounded(full),
                target,
                is_met.map_or("", verdict).into(),
            ]
        });
        let [small, full] = sizes.map(|size| size.to_string());
        println!("{}", table([work.name, &small, &full, "Target", ""], rows));
    }
}
