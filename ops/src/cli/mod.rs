//! The commands.

mod append;
pub(crate) mod args;
mod backup;
mod bundle;
mod check;
mod cluster;
mod common;
mod demo;
mod feed;
mod help;
mod init;
mod invite;
mod key;
mod listings;
mod peer;
mod queue;
mod read;
mod repair;
mod retention;
mod role;
mod serve;
mod status;
mod stream;
mod token;
mod verify;

use anyhow::Result;

use self::args::{Cli, ClusterCommand, Command, ConfigCommand, Discarding, KeyCommand, Restore};
use crate::base::failure::WrongUsage;
use crate::base::home::Home;
use crate::base::output;
use crate::client::{Client, Target};

pub(crate) async fn run(Cli { command, dir, config, url, allow_cleartext, json }: Cli) -> Result<()> {
    let home = Home::new(dir, config);
    match command {
        Command::Demo { .. }
        | Command::Init(_)
        | Command::Id
        | Command::Serve { .. }
        | Command::Config(_)
        | Command::Cluster(ClusterCommand::Init(_) | ClusterCommand::Join(_))
        | Command::Restore(Restore { finish: false, .. })
            if url.is_some() =>
        {
            Err(WrongUsage("this command works on a directory, not over HTTP; leave out --url".into()).into())
        }
        Command::Demo { exit } => demo::run(exit).await,
        Command::Init(options) => init::run(&home, options, json),
        Command::Id if json => output::json(&serde_json::json!({ "key": home.key()?.public().to_string() })),
        Command::Id => output::line(home.key()?.public()),
        Command::Serve { set } => serve::run(home, set).await,
        Command::Config(ConfigCommand::Check { set }) => check::run(&home, &set, json).await,
        Command::Restore(Restore { file: Some(file), check, .. }) => backup::restore(&home, file, check, json).await,
        Command::Cluster(ClusterCommand::Init(options)) => cluster::init(&home, options, allow_cleartext, json).await,
        Command::Cluster(ClusterCommand::Join(options)) => cluster::join(&home, options, allow_cleartext, json).await,
        Command::Completions { shell } => help::completions(shell),
        Command::Manpages { folder } => help::manpages(&folder),
        command => {
            let token = std::env::var("TIDEPOST_TOKEN").ok().map(|token| token.trim().to_owned());
            let target = url.map_or(Target::Dir(home), |url| Target::Url { url, token });
            let mut client = Client::for_user(target, allow_cleartext)?;
            let result = ask(&mut client, command, json).await;
            result.and(client.rest().await)
        }
    }
}

/// The commands that go through the API.
async fn ask(client: &mut Client, command: Command, json: bool) -> Result<()> {
    match command {
        Command::Peer(command) => peer::run(client, command, json).await,
        Command::Invite(options) => invite::invite(client, options, json).await,
        Command::Join(options) => invite::join(client, options, json).await,
        Command::Key(KeyCommand::Rotate) => key::rotate(client, json).await,
        Command::Bundle(command) => bundle::run(client, command, json).await,
        Command::Token(command) => token::run(client, command, json).await,
        Command::Role(command) => role::run(client, command, json).await,
        Command::Create { stream, content_type } => stream::create(client, &stream, &content_type, json).await,
        Command::Append(options) => append::run(client, options, json).await,
        Command::Read { stream, after, meta, follow } => read::run(client, &stream, after, meta || json, follow).await,
        Command::Feed(options) => feed::run(client, options).await,
        Command::Streams => listings::streams(client, json).await,
        Command::Close { stream } => stream::close(client, &stream, json).await,
        Command::Delete { stream, discarding } => stream::delete(client, &stream, discarding, json).await,
        Command::Forget { stream, discarding } => stream::forget(client, &stream, discarding, json).await,
        Command::Receipt { id, wait } => stream::receipt(client, id, wait, json).await,
        Command::Status { watch: false } => status::run(client, json).await,
        Command::Status { watch: true } => status::watch(client, json).await,
        Command::Health => status::health(client, json).await,
        Command::Queue(command) => queue::run(client, command, json).await,
        Command::Verify { stream } => verify::run(client, stream, json).await,
        Command::Repair(options) => repair::repair(client, options, json).await,
        Command::Restore(Restore { dry_run, yes, .. }) => {
            repair::finish(client, Discarding { dry_run, yes }, json).await
        }
        Command::Retire => retention::retire(client, json).await,
        Command::Trim(options) => retention::trim(client, options, json).await,
        Command::Cluster(command) => cluster::run(client, command, json).await,
        Command::Backup { file } => backup::save(client, file, json).await,
        Command::Demo { .. }
        | Command::Init(_)
        | Command::Id
        | Command::Serve { .. }
        | Command::Config(_)
        | Command::Completions { .. }
        | Command::Manpages { .. } => {
            unreachable!("these need no API")
        }
    }
}
