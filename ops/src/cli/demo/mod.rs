//! `tidepost demo`: three real servers, a cut link and a crash, told in plain words.

mod servers;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use self::servers::{Actor, Cable};
use crate::base::output;
use crate::cli::common::interruption::Interruptions;
use crate::schema::{Appended, StatusBody, VerifyEntry};

const STREAM: &str = "log@north";
const EACH_TIME: u64 = 500;

macro_rules! say {
    ($($text:tt)*) => { output::line(format_args!($($text)*))? };
}

pub(super) async fn run(exit: bool) -> Result<()> {
    let root =
        tempfile::Builder::new().prefix("tidepost-demo-").tempdir().context("could not make a scratch directory")?;
    let mut interruptions = Interruptions::catch()?;
    let mut actors = [
        Actor::init(root.path(), "north").await?,
        Actor::init(root.path(), "south").await?,
        Actor::init(root.path(), "east").await?,
    ];
    let mut result = tokio::select! {
        result = play(&mut actors) => result,
        () = interruptions.next() => Err(anyhow::anyhow!("the demo was interrupted before it had checked the copies")),
    };
    if result.is_ok() && !exit {
        result = tokio::select! {
            result = invite(&actors[1]) => result,
            () = interruptions.next() => Ok(()),
            () = output::closed() => Ok(()),
        };
    }
    for actor in &mut actors {
        actor.kill().await?;
    }
    result
}

async fn play([north, south, east]: &mut [Actor; 3]) -> Result<()> {
    say!("1. Three servers start on this machine, each a process with its own key and disk.");
    say!("   north hosts the stream {STREAM}. south and east may append to it, and keep copies.");
    let (south_cable, east_cable) = (Cable::to(north).await?, Cable::to(north).await?);
    for (remote, cable) in [(&*south, &south_cable), (&*east, &east_cable)] {
        let (own_key, north_key) = (remote.run(&["id"], "").await?, north.run(&["id"], "").await?);
        north.run(&["peer", "add", remote.name, "--key", &own_key, "--read", "*", "--append", "*"], "").await?;
        remote.run(&["peer", "add", "north", "--key", &north_key, "--address", &cable.address], "").await?;
    }
    for actor in [&mut *north, &mut *south, &mut *east] {
        actor.start().await?;
    }
    let link_is = |state| move |status: &StatusBody| status.peers.iter().all(|peer| peer.link == state);
    for actor in [&*north, &*south, &*east] {
        actor.wait_until("its links", link_is("up")).await?;
    }

    say!("\n2. With the TLS links up, south and east append {EACH_TIME} records each.");
    append(south, 0, &[]).await?;
    append(east, 0, &[]).await?;

    say!("\n3. The link between south and north is cut. south goes on appending.");
    south_cable.set_cut(true);
    south.wait_until("the cut", link_is("down")).await?;
    append(south, 1, &[]).await?;

    say!("\n4. north is paused, so it acks what east sends and does not apply it yet.");
    north.run(&["queue", "pause"], "").await?;
    append(east, 1, &["--no-wait"]).await?;
    east.wait_until("the acks", |status| status.peers[0].outbound == 0).await?;

    say!("\n5. north and south are killed with kill -9, and started again.");
    for actor in [&mut *north, &mut *south] {
        actor.kill().await?;
        actor.start().await?;
    }
    let (at_north, at_south) =
        (north.wait_until("its start", |_| true).await?, south.wait_until("its start", |_| true).await?);
    say!("   north finds {} deltas in its inbound queue.", at_north.inbound);
    say!("   south finds {} deltas in its outbound queue.", at_south.peers[0].outbound);

    say!("\n6. The link is mended, north resumes, and the queues drain by themselves.");
    south_cable.set_cut(false);
    north.run(&["queue", "resume"], "").await?;
    for actor in [&*south, &*east, &*north] {
        actor.run(&["queue", "drain", "--timeout", "60s"], "").await?;
    }

    say!("\n7. Each server's copy is read back and verified.");
    let hashes = [check(north).await?, check(south).await?, check(east).await?];
    ensure!(hashes.iter().all(|hash| *hash == hashes[0]), "the copies differ");
    say!("\nAll three hold the same signed history. Nothing was lost, repeated or reordered.");
    Ok(())
}

async fn append(actor: &Actor, round: u64, flags: &[&str]) -> Result<()> {
    let numbers = round * EACH_TIME..(round + 1) * EACH_TIME;
    let input: String = numbers.map(|n| format!("{{\"from\":\"{}\",\"n\":{n}}}\n", actor.name)).collect();
    let id = format!("{}-{round}", actor.name);
    let arguments = [&["append", STREAM, "--create", "--json", "--id", &id], flags].concat();
    let Appended { committed, queued, .. } = serde_json::from_str(&actor.run(&arguments, &input).await?)?;
    match queued {
        0 => say!("   {}: {committed} committed at north.", actor.name),
        _ => say!("   {}: {queued} queued, and synced to its own disk.", actor.name),
    }
    Ok(())
}

/// Gives the hash of the history.
async fn check(actor: &Actor) -> Result<String> {
    #[derive(Deserialize)]
    struct Record {
        from: String,
        n: u64,
    }
    let text = actor.run(&["read", STREAM], "").await?;
    let records: Vec<Record> = text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    for writer in ["south", "east"] {
        let numbers = records.iter().filter(|record| record.from == writer).map(|record| record.n);
        ensure!(
            numbers.eq(0..2 * EACH_TIME),
            "{} does not hold the records of {writer} once each and in order",
            actor.name
        );
    }
    let [verified]: [VerifyEntry; 1] = serde_json::from_str(&actor.run(&["verify", "--json"], "").await?)?;
    let (name, hash) = (actor.name, &verified.hash[..16]);
    say!("   {name}: {} records, each writer's once and in order; signatures hold; history hash {hash}", records.len());
    Ok(verified.hash)
}

async fn invite(south: &Actor) -> Result<()> {
    let program = std::env::current_exe()?;
    let command = format!("{} --dir {}", program.display(), south.home.dir.display());
    say!("\nThe servers are still running. Try these in another terminal:\n");
    say!("  {command} append {STREAM} '{{\"hello\":\"world\"}}'");
    say!("  {command} read {STREAM} --after {}", 4 * EACH_TIME - 2);
    say!("  {command} status");
    if let Some(metrics) = south.home.addresses().and_then(|addresses| addresses.metrics) {
        say!("  curl http://{metrics}/metrics");
    }
    say!("\nCtrl-C stops them and removes their files.");
    std::future::pending().await
}
