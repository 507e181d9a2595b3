//! An example of embedding: a stock ledger on two servers in one process, linked over loopback.
//!
//! The depot hosts the stream `stock`, and so orders its writes. The shop writes to it and keeps a
//! copy. Both run the rules in `stock.rs`, which keep a balance for each item and reject an
//! overdraft.
//!
//! `cargo run -p tidepost-replicator --example ledger`

mod stock;

use std::error::Error;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tidepost_replicator::wire::{ContentType, Outcome, Pattern, Records, SecretKey, StreamRef};
use tidepost_replicator::{Node, Options, PeerSettings, Progress, Settings, Submission};
use tokio::net::TcpListener;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// How long to wait for the outcome of a write.
const TIMEOUT: Duration = Duration::from_secs(60);

#[tokio::main]
async fn main() -> Result<()> {
    for line in run().await? {
        println!("{line}");
    }
    Ok(())
}

/// Writes three deltas at the shop, and returns lines that describe their outcomes and the
/// balances.
async fn run() -> Result<Vec<String>> {
    let dir = tempfile::tempdir()?;
    let (depot, shop) = open(dir.path()).await?;
    let ledger: StreamRef = "stock@depot".parse()?;
    let mut lines = Vec::new();
    let create = Submission::create(ledger.clone(), ContentType::json(), Some("stock".parse()?));
    depot.submit(create.waiting(TIMEOUT)).await??.unless_rejected()?;

    for movements in [
        r#"[{"item": "rope", "change": 10}, {"item": "lamp", "change": 2}]"#,
        r#"[{"item": "rope", "change": -4}]"#,
        r#"[{"item": "rope", "change": -1}, {"item": "lamp", "change": -3}]"#,
    ] {
        // Once `submit` returns, the delta is on the shop's disk, even if the depot is out of
        // reach.
        let append = Submission::append(
            ledger.clone(),
            ContentType::json(),
            Records::json(movements.into())?,
        );
        let id = shop.submit(append).await??.id;
        lines.push(match shop.receipt(id, TIMEOUT).await?.map(|receipt| receipt.progress) {
            Some(Progress::Settled(Outcome::Committed(tail))) => {
                format!("committed through version {}", tail.version)
            }
            Some(Progress::Settled(Outcome::Rejected(why))) => format!("rejected: {why}"),
            _ => "no outcome yet".into(),
        });
    }

    // Wait until the shop has its own copy of the three records that were accepted.
    let mut changes = shop.changes(Some(ledger.clone()));
    while shop.head(ledger.clone(), false).await?.committed.mark.place.version < 3 {
        changes.next().await?;
    }
    for (name, node) in [("depot", depot), ("shop", shop)] {
        for (item, balance) in node.state(ledger.clone(), "").await?.entries {
            lines.push(format!(
                "at the {name}: {} {}",
                str::from_utf8(&balance)?,
                str::from_utf8(&item)?
            ));
        }
        node.stop().await?;
    }
    Ok(lines)
}

/// Starts the depot and the shop as each other's peers. The shop dials the depot.
async fn open(dir: &Path) -> Result<(Node, Node)> {
    let depot_key = new_key()?;
    let shop_key = new_key()?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let mut shop_as_peer = PeerSettings::new(shop_key.public());
    shop_as_peer.grants.read = vec![Pattern::all()];
    shop_as_peer.grants.append = vec![Pattern::all()];
    let mut depot_as_peer = PeerSettings::new(depot_key.public());
    depot_as_peer.addresses = vec![listener.local_addr()?.to_string()];

    let mut depot = options(dir, "depot", depot_key)?;
    depot.settings.peers.insert("shop".parse()?, shop_as_peer);
    depot.listener = Some(listener);
    let mut shop = options(dir, "shop", shop_key)?;
    shop.settings.peers.insert("depot".parse()?, depot_as_peer);
    Ok((Node::open(depot).await?, Node::open(shop).await?))
}

fn options(dir: &Path, name: &str, key: SecretKey) -> Result<Options> {
    let mut options = Options::new(dir.join(name), key, Settings::new(name.parse()?));
    options.applies.insert("stock".parse()?, Arc::new(stock::Stock));
    Ok(options)
}

/// Makes a random key. A real program stores its key, with `to_pem` and `from_pem`.
fn new_key() -> Result<SecretKey> {
    let mut seed = [0; 32];
    getrandom::fill(&mut seed).map_err(|error| error.to_string())?;
    Ok(SecretKey::from_seed(seed))
}

#[tokio::test]
async fn the_overdraft_is_rejected_whole_and_both_servers_have_the_balances() {
    let expected = [
        "committed through version 2",
        "committed through version 3",
        "rejected: the stream's rules do not allow it: there are 2 of lamp, which cannot change by -3",
        "at the depot: 2 lamp",
        "at the depot: 6 rope",
        "at the shop: 2 lamp",
        "at the shop: 6 rope",
    ];
    assert_eq!(run().await.unwrap(), expected);
}
