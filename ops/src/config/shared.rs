//! Dividing a member's configuration into what the whole cluster has in common and what is its own, with the comments.

use anyhow::{Context, Result};
use toml_edit::{DocumentMut, Item, Table, TableLike, value};

use super::cluster::SECTION;
use super::edit::text_like;
use super::parse_socket;

/// Each member's own settings, by section.
const OWN: [(&str, &[&str]); 5] = [
    ("link", &["listen"]),
    ("api", &["listen", "cert", "key", "behind_proxy"]),
    ("metrics", &["listen"]),
    ("log", &["format"]),
    (SECTION, &["member", "listen", "advertise", "api_url", "roles", "roles_ca", "allow_cleartext"]),
];

/// In what is shared, and in no member's file: the certificate itself, since a path means nothing elsewhere.
const CA_TEXT: &str = "roles_ca_pem";

/// What a new member starts with. From then on it is that member's own.
pub(crate) struct RolesHint {
    pub(crate) url: String,
    pub(crate) ca: Option<String>,
}

/// A key within `[cluster]`, with its value. With `None` the key is not written.
pub(crate) type ClusterSetting = (&'static str, Option<String>);

fn document(text: &str) -> Result<DocumentMut> {
    text.parse().ok().context("the configuration is not valid TOML; `tidepost config check` names the line")
}

fn section<'a>(document: &'a mut DocumentMut, name: &str) -> Result<&'a mut dyn TableLike> {
    let section = document.entry(name).or_insert(Item::Table(Table::new()));
    section.as_table_like_mut().with_context(|| format!("{name} is not a table"))
}

fn common_part(text: &str) -> Result<DocumentMut> {
    let mut document = document(text)?;
    for (name, keys) in OWN {
        let Some(section) = document.get_mut(name).and_then(Item::as_table_like_mut) else { continue };
        keys.iter().chain([&CA_TEXT]).for_each(|key| drop(section.remove(key)));
        if section.is_empty() {
            document.remove(name);
        }
    }
    Ok(document)
}

/// It changes with any setting or comment that is not the member's own.
pub(crate) fn fingerprint(text: &str) -> Result<blake3::Hash> {
    let common = common_part(text)?.to_string();
    let lines: Vec<_> = common.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    Ok(blake3::hash(lines.join("\n").as_bytes()))
}

/// What goes into the journal.
pub(crate) fn for_sharing(text: &str, roles: &RolesHint) -> Result<String> {
    let mut document = common_part(text)?;
    let cluster = section(&mut document, SECTION)?;
    cluster.insert("roles", value(&roles.url));
    roles.ca.iter().for_each(|ca| drop(cluster.insert(CA_TEXT, value(ca))));
    Ok(document.to_string())
}

pub(crate) fn roles_hint(shared: &str) -> Result<RolesHint> {
    let document = document(shared)?;
    let text = |key| Some(document.get(SECTION)?.get(key)?.as_str()?.to_owned());
    Ok(RolesHint { url: text("roles").context("the cluster's configuration names no role log")?, ca: text(CA_TEXT) })
}

/// The common part of `shared`, with the member's own settings as they are in `own`.
pub(crate) fn with_own(shared: &str, own: &str) -> Result<String> {
    let (mut merged, own) = (common_part(shared)?, document(own)?);
    for (name, keys) in OWN {
        let Some(from) = own.get(name) else { continue };
        for (key, item) in keys.iter().filter_map(|key| from.as_table_like()?.get_key_value(key)) {
            let mut heading = Table::new();
            from.as_table().into_iter().for_each(|table| *heading.decor_mut() = table.decor().clone());
            match merged.entry(name).or_insert(Item::Table(heading)) {
                Item::Table(table) => drop(table.insert_formatted(key, item.clone())),
                // An inline table has no room for comments.
                inline => {
                    let bare = item.as_value().map(|value| value.clone().decorated(" ", " "));
                    inline.as_inline_table_mut().zip(bare).map(|(table, value)| table.insert(key.get(), value));
                }
            }
        }
    }
    // An API that other machines can reach asks for tokens, whatever the other members do.
    if let Some(api) = merged.get_mut("api").and_then(Item::as_table_like_mut) {
        let listen = api.get("listen").and_then(|listen| parse_socket(listen.as_str()?.trim()).ok());
        let is_proxied = api.get("behind_proxy").and_then(Item::as_bool) == Some(true);
        if is_proxied || listen.is_some_and(|listen| !listen.ip().is_loopback()) {
            api.remove("auth");
        }
    }
    Ok(merged.to_string())
}

/// The file with these settings in `[cluster]`.
pub(crate) fn with_cluster(text: &str, settings: &[ClusterSetting]) -> Result<String> {
    let mut document = document(text)?;
    let cluster = section(&mut document, SECTION)?;
    for (key, setting) in settings {
        setting.iter().for_each(|setting| drop(cluster.insert(key, value(setting))));
    }
    Ok(text_like(text, &document))
}

/// The file with `cluster.allow_cleartext` set, if that `is_allowed`.
pub(crate) fn with_cleartext(text: String, is_allowed: bool) -> Result<String> {
    if !is_allowed {
        return Ok(text);
    }
    let mut document = document(&text)?;
    section(&mut document, SECTION)?.insert("allow_cleartext", value(true));
    Ok(text_like(&text, &document))
}

/// The file of a server of its own. One that is that already stays as it is, byte for byte.
pub(crate) fn without_cluster(text: &str) -> Result<String> {
    let mut document = document(text)?;
    Ok(if document.remove(SECTION).is_some() { document.to_string() } else { text.into() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    const A: &str = "name = 'north'\n[api]\n# ours\nlisten = '127.0.0.1:1'\n# why\nwait = '9s'\nauth = false\n\
                     [cluster]\nmember = 'a'\nlisten = '127.0.0.1:2'\nroles = 'etcd://a:1/k'\nlease = '3s'\n";
    const B: &str = "name = 'north'\nlog.format = 'json'\n[api]\n# theirs\nlisten = '10.0.0.2:1'\nbehind_proxy = true\n\
                     [cluster]\nmember = 'b'\nlisten = '10.0.0.2:2'\nroles = 'etcd://b:1/k'\n";

    fn shared(text: &str) -> String {
        for_sharing(text, &RolesHint { url: "etcd://a:1/k".into(), ca: Some("PEM\nLINES\n".into()) }).unwrap()
    }

    #[test]
    fn a_member_takes_what_is_common_and_keeps_what_is_its_own() {
        let inline = "name = 'north'\napi = { wait = '9s' }\ncluster.lease = '3s' # short\n# why\n[flow]\n";
        for text in [A, inline] {
            let merged = with_own(&shared(text), B).unwrap();
            let config = Config::parse("t.toml".as_ref(), &merged, &[]).unwrap();
            let cluster = config.cluster.unwrap();
            assert_eq!((config.api.wait.as_secs(), cluster.lease.as_secs()), (9, 3), "{merged}");
            assert_eq!((cluster.identity.member.as_str(), config.api.listen.to_string()), ("b", "10.0.0.2:1".into()));
            assert_eq!(cluster.identity.roles, "etcd://b:1/k".parse().unwrap());
            assert!(config.api.auth && merged.contains("# why") && !merged.contains("# ours"), "{merged}");
        }
        assert_eq!(roles_hint(&shared(A)).unwrap().ca.unwrap(), "PEM\nLINES\n");
    }

    #[test]
    fn only_an_edit_of_the_common_part_changes_the_fingerprint() {
        let same =
            [A.replace(":1'", ":7'"), format!("{A}\n[log]\nformat = 'json'\n"), with_own(&shared(A), A).unwrap()];
        let other = [A.replace("9s", "8s"), A.replace("# why", "# why not"), format!("{A}min_in_sync = 1\n")];
        assert!(same.iter().all(|text| fingerprint(text).unwrap() == fingerprint(A).unwrap()));
        assert!(other.iter().all(|text| fingerprint(text).unwrap() != fingerprint(A).unwrap()));
    }
}
