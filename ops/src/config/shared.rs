//! A cluster is one server on several machines, called members. This file divides a member's
//! configuration into the *common part*, which all members share, and the member's *own settings*,
//! such as its addresses, and merges the two again.
//!
//! The coordinator, the member that leads, replicates the common part, and each member writes it to
//! its file together with its own settings. These are pure functions from text to text, and they
//! keep the comments.

use anyhow::{Context, Result};
use toml_edit::{DocumentMut, Item, Key, Table, TableLike, value};

use super::cluster::SECTION;
use super::edit::with_line_endings_of;
use super::parse_socket;

/// The settings that are each member's own, by section.
const OWN: [(&str, &[&str]); 5] = [
    ("link", &["listen"]),
    ("api", &["listen", "cert", "key", "behind_proxy"]),
    ("metrics", &["listen"]),
    ("log", &["format"]),
    (
        SECTION,
        &[
            "member",
            "listen",
            "advertise",
            "api_url",
            "roles",
            "roles_ca",
            "roles_user",
            "roles_password_file",
            "roles_cert",
            "roles_key",
            "allow_cleartext",
        ],
    ),
];

/// The key that holds the role log's certificate authority in the replicated text, where a path
/// would mean nothing. No member's file has it.
const CA_TEXT: &str = "roles_ca_pem";

/// Where a new member first looks for the role log, the store that records who the coordinator is.
/// From then on that is one of the member's own settings.
pub(crate) struct RolesHint {
    pub(crate) url: String,
    /// The certificate authority to trust for it, as PEM.
    pub(crate) ca: Option<String>,
}

/// A key within `[cluster]`, with its value. With `None` the key is not written.
pub(crate) type ClusterSetting = (&'static str, Option<String>);

fn document(text: &str) -> Result<DocumentMut> {
    text.parse()
        .ok()
        .context("the configuration is not valid TOML; `tidepost config check` names the line")
}

/// The section with this name, which is made if it is missing.
fn section<'a>(document: &'a mut DocumentMut, name: &str) -> Result<&'a mut dyn TableLike> {
    let section = document.entry(name).or_insert(Item::Table(Table::new()));
    section.as_table_like_mut().with_context(|| format!("{name} is not a table"))
}

/// The configuration without any member's own settings, or the sections that only held those.
fn common_part(text: &str) -> Result<DocumentMut> {
    let mut document = document(text)?;
    for (name, keys) in OWN {
        let Some(section) = document.get_mut(name).and_then(Item::as_table_like_mut) else {
            continue;
        };
        for key in keys.iter().chain([&CA_TEXT]) {
            section.remove(key);
        }
        if section.is_empty() {
            document.remove(name);
        }
    }
    Ok(document)
}

/// A hash of the common part. It changes with any setting or comment there, and not with blank
/// lines or indentation.
pub(crate) fn fingerprint(text: &str) -> Result<blake3::Hash> {
    let common = common_part(text)?.to_string();
    let lines: Vec<_> = common.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    Ok(blake3::hash(lines.join("\n").as_bytes()))
}

/// The text that the coordinator replicates: the common part, with `roles` for new members.
pub(crate) fn for_sharing(text: &str, roles: &RolesHint) -> Result<String> {
    let mut document = common_part(text)?;
    let cluster = section(&mut document, SECTION)?;
    cluster.insert("roles", value(&roles.url));
    if let Some(ca) = &roles.ca {
        cluster.insert(CA_TEXT, value(ca));
    }
    Ok(document.to_string())
}

/// Reads back the hint that [`for_sharing`] has put into `shared`.
pub(crate) fn roles_hint(shared: &str) -> Result<RolesHint> {
    let document = document(shared)?;
    let text = |key| Some(document.get(SECTION)?.get(key)?.as_str()?.to_owned());
    Ok(RolesHint {
        url: text("roles").context("the cluster's configuration names no role log")?,
        ca: text(CA_TEXT),
    })
}

/// The common part of `shared`, with the member's own settings as they are in `own`.
pub(crate) fn with_own(shared: &str, own: &str) -> Result<String> {
    let mut merged = common_part(shared)?;
    let own = document(own)?;
    for (name, keys) in OWN {
        let Some(own_section) = own.get(name) else { continue };
        for (key, item) in
            keys.iter().filter_map(|key| own_section.as_table_like()?.get_key_value(key))
        {
            let section = merged.entry(name).or_insert_with(|| empty_section_like(own_section));
            copy_setting(section, key, item);
        }
    }
    if let Some(api) = merged.get_mut("api").and_then(Item::as_table_like_mut) {
        require_auth_if_exposed(api);
    }
    Ok(merged.to_string())
}

/// An empty section with the comments that stand around the heading of `model`.
fn empty_section_like(model: &Item) -> Item {
    let mut section = Table::new();
    if let Some(model) = model.as_table() {
        *section.decor_mut() = model.decor().clone();
    }
    Item::Table(section)
}

/// Copies a setting into `section`, with its comments unless that is an inline table.
fn copy_setting(section: &mut Item, key: &Key, item: &Item) {
    if let Some(table) = section.as_table_mut() {
        table.insert_formatted(key, item.clone());
    } else if let Some(table) = section.as_inline_table_mut()
        && let Some(value) = item.as_value()
    {
        table.insert(key.get(), value.clone().decorated(" ", " "));
    }
}

/// Takes `auth` out of `[api]` if other machines can reach this member's API. That API then asks
/// for tokens, whatever the other members do.
fn require_auth_if_exposed(api: &mut dyn TableLike) {
    let listen = api.get("listen").and_then(|listen| parse_socket(listen.as_str()?.trim()).ok());
    let is_proxied = api.get("behind_proxy").and_then(Item::as_bool) == Some(true);
    if is_proxied || listen.is_some_and(|listen| !listen.ip().is_loopback()) {
        api.remove("auth");
    }
}

/// The configuration with these settings in `[cluster]`.
pub(crate) fn with_cluster(text: &str, settings: &[ClusterSetting]) -> Result<String> {
    let mut document = document(text)?;
    let cluster = section(&mut document, SECTION)?;
    for (key, setting) in settings {
        if let Some(setting) = setting {
            cluster.insert(key, value(setting));
        }
    }
    Ok(with_line_endings_of(text, &document))
}

/// The configuration with `cluster.allow_cleartext = true` if `is_allowed`, and otherwise as it is.
pub(crate) fn with_cleartext(text: String, is_allowed: bool) -> Result<String> {
    if !is_allowed {
        return Ok(text);
    }
    let mut document = document(&text)?;
    section(&mut document, SECTION)?.insert("allow_cleartext", value(true));
    Ok(with_line_endings_of(&text, &document))
}

/// The configuration without `[cluster]`. One that has none stays as it is, byte for byte.
pub(crate) fn without_cluster(text: &str) -> Result<String> {
    let mut document = document(text)?;
    Ok(if document.remove(SECTION).is_some() { document.to_string() } else { text.into() })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    const A: &str = "name = 'north'\n[api]\n# ours\nlisten = '127.0.0.1:1'\n# why\nwait = '9s'\n\
                     auth = false\n[cluster]\nmember = 'a'\nlisten = '127.0.0.1:2'\n\
                     roles = 'etcd://a:1/k'\nlease = '3s'\n";
    const B: &str = "name = 'north'\nlog.format = 'json'\n[api]\n# theirs\n\
                     listen = '10.0.0.2:1'\nbehind_proxy = true\n[cluster]\nmember = 'b'\n\
                     listen = '10.0.0.2:2'\nroles = 'etcd://b:1/k'\n";

    fn shared(text: &str) -> String {
        for_sharing(
            text,
            &RolesHint { url: "etcd://a:1/k".into(), ca: Some("PEM\nLINES\n".into()) },
        )
        .unwrap()
    }

    #[test]
    fn a_member_takes_what_is_common_and_keeps_what_is_its_own() {
        let inline =
            "name = 'north'\napi = { wait = '9s' }\ncluster.lease = '3s' # short\n# why\n[flow]\n";
        for text in [A, inline] {
            let merged = with_own(&shared(text), B).unwrap();
            let config = Config::parse("t.toml".as_ref(), &merged, &[]).unwrap();
            let cluster = config.cluster.unwrap();
            assert_eq!((config.api.wait.as_secs(), cluster.lease.as_secs()), (9, 3), "{merged}");
            assert_eq!(
                (cluster.identity.member.as_str(), config.api.listen.to_string()),
                ("b", "10.0.0.2:1".into())
            );
            assert_eq!(cluster.identity.roles, "etcd://b:1/k".parse().unwrap());
            assert!(
                config.api.auth && merged.contains("# why") && !merged.contains("# ours"),
                "{merged}"
            );
        }
        assert_eq!(roles_hint(&shared(A)).unwrap().ca.unwrap(), "PEM\nLINES\n");
    }

    #[test]
    fn only_an_edit_of_the_common_part_changes_the_fingerprint() {
        let same = [
            A.replace(":1'", ":7'"),
            format!("{A}\n[log]\nformat = 'json'\n"),
            with_own(&shared(A), A).unwrap(),
        ];
        let other = [
            A.replace("9s", "8s"),
            A.replace("# why", "# why not"),
            format!("{A}min_in_sync = 1\n"),
        ];
        assert!(same.iter().all(|text| fingerprint(text).unwrap() == fingerprint(A).unwrap()));
        assert!(other.iter().all(|text| fingerprint(text).unwrap() != fingerprint(A).unwrap()));
    }
}
