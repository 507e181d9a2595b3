//! `tidepost demo`, which takes three real servers through a cut link and a crash, tells the story
//! as it goes, and then checks that all three hold the same history.
//!
//! North hosts the one stream, which means that it orders the writes. South and east append to it
//! and keep copies, and must end up with every record once and in its writer's order. This file has
//! the story and the checks, and `servers` runs the processes and the proxies whose connections are
//! cut.
//!
//! The demo touches no existing server. Its three servers listen on loopback, and have their
//! directories in a temporary one that is removed at the end.

mod servers;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use serde::Deserialize;

use self::servers::{DemoServer, Proxy};
use crate::base::output;
use crate::cli::common::cells::short_hash;
use crate::cli::common::interruption::Interruptions;
use crate::schema::{Appended, StatusBody, VerifyEntry};

/// The one stream of the demo, which north hosts.
const STREAM: &str = "log@north";
/// How many records south and east each append in each of their two rounds.
const RECORDS_PER_ROUND: u64 = 500;

/// Prints a line of the story, and returns from the calling function if that fails.
macro_rules! say {
    ($($text:tt)*) => { output::line(format_args!($($text)*))? };
}

/// The arguments of `tidepost demo`.
#[derive(Debug, Args)]
pub(super) struct DemoArgs {
    /// Stop the servers at the end, and do not wait for Ctrl-C
    #[arg(long)]
    exit: bool,
}

pub(super) async fn run(args: DemoArgs) -> Result<()> {
    let root = tempfile::Builder::new()
        .prefix("tidepost-demo-")
        .tempdir()
        .context("could not make a scratch directory")?;
    let mut interruptions = Interruptions::catch()?;
    let mut servers = [
        DemoServer::init(root.path(), "north").await?,
        DemoServer::init(root.path(), "south").await?,
        DemoServer::init(root.path(), "east").await?,
    ];
    let mut result = tokio::select! {
        result = play(&mut servers) => result,
        () = interruptions.next() => {
            Err(anyhow!("the demo was interrupted before it had checked the copies"))
        }
    };
    if result.is_ok() && !args.exit {
        result = tokio::select! {
            result = suggest_commands(&servers[1]) => result,
            () = interruptions.next() => Ok(()),
            () = output::closed() => Ok(()),
        };
    }
    for server in &mut servers {
        server.kill().await?;
    }
    result
}

/// Goes through the steps of the story, and fails if any copy is wrong at the end.
async fn play(servers: &mut [DemoServer; 3]) -> Result<()> {
    let [north, south, east] = servers;
    say!("1. Three servers start on this machine, each a process with its own key and disk.");
    say!("   north hosts the stream {STREAM}. south and east may append to it, and keep copies.");
    let south_proxy = Proxy::to(north).await?;
    let east_proxy = Proxy::to(north).await?;
    for (remote, proxy) in [(&*south, &south_proxy), (&*east, &east_proxy)] {
        let own_key = remote.run(&["id"]).await?;
        let north_key = north.run(&["id"]).await?;
        north
            .run(&["peer", "add", remote.name, "--key", &own_key, "--read", "*", "--append", "*"])
            .await?;
        remote
            .run(&["peer", "add", "north", "--key", &north_key, "--address", &proxy.address])
            .await?;
    }
    for server in [&mut *north, &mut *south, &mut *east] {
        server.start().await?;
    }
    let link_is =
        |state| move |status: &StatusBody| status.peers.iter().all(|peer| peer.link == state);
    for server in [&*north, &*south, &*east] {
        server.wait_until("its links", link_is("up")).await?;
    }

    say!("\n2. With the TLS links up, south and east append {RECORDS_PER_ROUND} records each.");
    append(south, 0, &[]).await?;
    append(east, 0, &[]).await?;

    say!("\n3. The link between south and north is cut. south goes on appending.");
    south_proxy.cut();
    south.wait_until("the cut", link_is("down")).await?;
    append(south, 1, &[]).await?;

    say!("\n4. north is paused, so it acks what east sends and does not apply it yet.");
    north.run(&["queue", "pause"]).await?;
    append(east, 1, &["--no-wait"]).await?;
    east.wait_until("the acks", |status| status.peers[0].outbound == 0).await?;

    say!("\n5. north and south are killed with kill -9, and started again.");
    for server in [&mut *north, &mut *south] {
        server.kill().await?;
        server.start().await?;
    }
    let at_north = north.wait_until("its start", |_| true).await?;
    let at_south = south.wait_until("its start", |_| true).await?;
    say!("   north finds {} deltas in its inbound queue.", at_north.inbound);
    say!("   south finds {} deltas in its outbound queue.", at_south.peers[0].outbound);

    say!("\n6. The link is mended, north resumes, and the queues drain by themselves.");
    south_proxy.mend();
    north.run(&["queue", "resume"]).await?;
    for server in [&*south, &*east, &*north] {
        server.run(&["queue", "drain", "--timeout", "60s"]).await?;
    }

    say!("\n7. Each server's copy is read back and verified.");
    let hashes = [check(north).await?, check(south).await?, check(east).await?];
    ensure!(hashes.iter().all(|hash| *hash == hashes[0]), "the copies differ");
    say!("\nAll three hold the same signed history. Nothing was lost, repeated or reordered.");
    Ok(())
}

/// Appends the records of one round, which carry the server's name and consecutive numbers.
async fn append(server: &DemoServer, round: u64, flags: &[&str]) -> Result<()> {
    let numbers = round * RECORDS_PER_ROUND..(round + 1) * RECORDS_PER_ROUND;
    let input: String =
        numbers.map(|n| format!("{{\"from\":\"{}\",\"n\":{n}}}\n", server.name)).collect();
    let id = format!("{}-{round}", server.name);
    let arguments = [&["append", STREAM, "--create", "--json", "--id", &id], flags].concat();
    let Appended { committed, queued, .. } =
        serde_json::from_str(&server.run_with_input(&arguments, &input).await?)?;
    match queued {
        0 => say!("   {}: {committed} committed at north.", server.name),
        _ => say!("   {}: {queued} queued, and synced to its own disk.", server.name),
    }
    Ok(())
}

/// Checks that the server's copy has each writer's records once and in order, and gives the hash of
/// its history.
async fn check(server: &DemoServer) -> Result<String> {
    #[derive(Deserialize)]
    struct Record {
        from: String,
        n: u64,
    }
    let text = server.run(&["read", STREAM]).await?;
    let records: Vec<Record> = text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    for writer in ["south", "east"] {
        let numbers = records.iter().filter(|record| record.from == writer).map(|record| record.n);
        ensure!(
            numbers.eq(0..2 * RECORDS_PER_ROUND),
            "{} does not hold the records of {writer} once each and in order",
            server.name
        );
    }
    let [verified]: [VerifyEntry; 1] =
        serde_json::from_str(&server.run(&["verify", "--json"]).await?)?;
    let name = server.name;
    let hash = short_hash(&verified.hash);
    say!(
        "   {name}: {} records, each writer's once and in order; signatures hold; history \
         hash {hash}",
        records.len()
    );
    Ok(verified.hash)
}

/// Prints commands for the user to try at south, and then waits for ever.
async fn suggest_commands(south: &DemoServer) -> Result<()> {
    let program = std::env::current_exe()?;
    let command = format!("{} --dir {}", program.display(), south.home.dir.display());
    say!("\nThe servers are still running. Try these in another terminal:\n");
    say!("  {command} append {STREAM} '{{\"hello\":\"world\"}}'");
    say!("  {command} read {STREAM} --after {}", 4 * RECORDS_PER_ROUND - 2);
    say!("  {command} status");
    if let Some(metrics) = south.home.addresses().and_then(|addresses| addresses.metrics) {
        say!("  curl http://{metrics}/metrics");
    }
    say!("\nCtrl-C stops them and removes their files.");
    std::future::pending().await
}
