//! `tidepost init`.

use anyhow::{Result, bail};
use data_encoding::HEXLOWER;
use tidepost_wire::SecretKey;

use super::args::{Init, Ports};
use crate::base::home::{Home, read_key, write_file};
use crate::base::output::{self, tell};
use crate::base::random::random_bytes;
use crate::base::user::as_invoker;
use crate::config::{Config, template};

/// The configuration is written last, so an `init` that was cut short can be run again.
pub(super) fn run(home: &Home, options: Init, json: bool) -> Result<()> {
    let Init { name, ports: Ports { listen, api, metrics }, no_auth, key_file, if_missing } = options;
    let (dir, text) = (home.dir.display(), template(&name, listen, api, metrics, !no_auth));
    let config = Config::parse(&home.config, &text, &[])?;
    let given = as_invoker(|| key_file.as_deref().map(read_key)).transpose()?;
    home.make_dir()?;
    let _lock = home.lock_config()?;

    let (has_key, has_config) = (home.key_file().exists(), home.has_config());
    let has_other_name = has_config && Config::load(home, &[])?.node.name != name;
    let is_new = !(has_key && has_config);
    if !is_new && !if_missing {
        bail!("{dir} holds a server already; give another --dir, or --if-missing to keep it");
    }
    if has_other_name {
        bail!("{} is for a server with another name; give that name, or another --dir", home.config.display());
    }
    if !has_key && given.is_none() && home.data().exists() {
        bail!(
            "{dir} holds data but no server.key; put the key back, give it with --key-file, or if it is lost, run `tidepost key rotate`"
        );
    }
    let key = match (has_key.then(|| home.key()).transpose()?, given) {
        (Some(present), Some(given)) if present.public() != given.public() => {
            bail!("{dir} holds another key than the one given; leave out --key-file, or give another --dir")
        }
        (Some(present), _) => present,
        (None, given) => {
            let key = given.map_or_else(|| random_bytes().map(SecretKey::from_seed), Ok)?;
            write_file(&home.key_file(), &key.to_pem())?;
            key
        }
    };
    if !home.token_file().exists() {
        write_file(&home.token_file(), &(HEXLOWER.encode(&random_bytes::<32>()?) + "\n"))?;
    }
    if !has_config {
        home.write_config(&text)?;
    }

    let (name, key) = (&config.node.name, key.public());
    if json {
        return output::json(&serde_json::json!({ "name": name, "key": key.to_string(), "created": is_new }));
    }
    tell!("{} {name} in {dir}, with the key {key}", if is_new { "made the server" } else { "kept the server" });
    match config.check_listeners() {
        Err(why) if !has_config => tell!("before it can run: {why}"),
        _ => tell!("next: `tidepost peer add` for each peer, and `tidepost serve`"),
    }
    Ok(())
}
