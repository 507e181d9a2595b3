//! `tidepost init`, which makes a new server's directory with its key, admin token and
//! configuration. The data itself is made when it is first opened.
//!
//! No file that exists is ever replaced, and the configuration is written last. So an `init` that
//! was cut short can be run again.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;
use data_encoding::HEXLOWER;
use tidepost_wire::{PublicKey, SecretKey, ServerName};

use super::common::flags::Ports;
use crate::base::home::{Home, read_key, write_file};
use crate::base::output::{self, tell};
use crate::base::random::random_bytes;
use crate::base::user::as_invoker;
use crate::config::{API_LISTEN, Config, LINK_LISTEN, Listen, METRICS_LISTEN, template};

/// The arguments of `tidepost init`.
#[derive(Debug, Args)]
pub(super) struct InitArgs {
    /// The name by which peers know this server, such as north or north.example
    #[arg(long)]
    name: ServerName,
    #[command(flatten)]
    ports: Ports,
    /// Let programs on this machine use streams with no token
    #[arg(long)]
    no_auth: bool,
    /// Use this ed25519 key (PKCS#8 PEM) in place of a new one
    #[arg(long, value_name = "FILE")]
    key_file: Option<PathBuf>,
    /// Do nothing if the directory holds a server already
    #[arg(long)]
    if_missing: bool,
}

pub(super) fn run(home: &Home, args: InitArgs, json: bool) -> Result<()> {
    let InitArgs { name, ports, no_auth, key_file, if_missing } = args;
    let dir = home.dir.display();
    let text = template(&name, ports.listen, ports.api, ports.metrics, !no_auth);
    let config = Config::parse(&home.config, &text, &[])?;
    let given_key = as_invoker(|| key_file.as_deref().map(read_key)).transpose()?;
    home.make_dir()?;
    let _config_lock = home.lock_config()?;

    let has_config = home.has_config();
    let has_other_name = has_config && Config::load(home, &[])?.node.name != name;
    // A directory that lacks either file is not a whole server yet, so `init` completes it.
    let is_new = !has_config || !home.key_file().exists();
    if !is_new && !if_missing {
        bail!("{dir} holds a server already; give another --dir, or --if-missing to keep it");
    }
    if has_other_name {
        let path = home.config.display();
        bail!("{path} is for a server with another name; give that name, or another --dir");
    }
    let key = write_missing_files(home, given_key, &text)?;

    let name = &config.node.name;
    if json {
        return output::json(
            &serde_json::json!({ "name": name, "key": key.to_string(), "created": is_new }),
        );
    }
    let verb = if is_new { "made" } else { "kept" };
    tell!("{verb} the server {name} in {dir}, with the key {key}");
    match config.check_listeners() {
        Err(why) if !has_config => tell!("before it can run: {why}"),
        _ => tell!("next: `tidepost peer add` for each peer, and `tidepost serve`"),
    }
    if is_new {
        tell!(
            "or, if it replaces a lost server, `tidepost join` a peer's `invite {name} --replace`"
        );
    }
    Ok(())
}

/// Makes whatever the directory lacks of a server called `name`, with the default settings. It
/// leaves a whole server alone.
pub(super) fn complete(home: &Home, name: &ServerName) -> Result<()> {
    if home.has_config() && home.key_file().exists() && home.token_file().exists() {
        return Ok(());
    }
    home.make_dir()?;
    let _config_lock = home.lock_config()?;
    if home.has_config() && Config::load(home, &[])?.node.name != *name {
        bail!("{} is not for the server {name}; give another --dir", home.config.display());
    }
    let listen = |address: &str| anyhow::Ok(Listen(Some(address.parse()?)));
    let auth = true;
    let text =
        template(name, listen(LINK_LISTEN)?, API_LISTEN.parse()?, listen(METRICS_LISTEN)?, auth);
    let key = write_missing_files(home, None, &text)?;
    tell!("made the server {name} in {}, with the key {key}", home.dir.display());
    Ok(())
}

/// Writes those of the key, the admin token and the configuration that are missing, and gives the
/// directory's public key. The caller has locked the configuration.
fn write_missing_files(home: &Home, key: Option<SecretKey>, config: &str) -> Result<PublicKey> {
    let key = keep_or_write_key(home, key)?.public();
    if !home.token_file().exists() {
        write_file(&home.token_file(), &(HEXLOWER.encode(&random_bytes::<32>()?) + "\n"))?;
    }
    if !home.has_config() {
        home.write_config(config)?;
    }
    Ok(key)
}

/// Gives the directory's key. If it has none, this writes the `given` key, or else a new one.
fn keep_or_write_key(home: &Home, given: Option<SecretKey>) -> Result<SecretKey> {
    let dir = home.dir.display();
    if home.key_file().exists() {
        let present = home.key()?;
        if given.is_some_and(|given| given.public() != present.public()) {
            bail!(
                "{dir} holds another key than the one given; leave out --key-file, or give another \
                 --dir"
            );
        }
        return Ok(present);
    }
    let key = match given {
        Some(key) => key,
        None if home.data().exists() => bail!(
            "{dir} holds data but no server.key; put the key back, give it with --key-file, or if \
             it is lost, run `tidepost key rotate`"
        ),
        None => SecretKey::from_seed(random_bytes()?),
    };
    write_file(&home.key_file(), &key.to_pem())?;
    Ok(key)
}
