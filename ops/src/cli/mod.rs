//! The commands of the `tidepost` program, and the dispatch from a parsed command line to each.
//!
//! [`command_line`] lists the commands and has the global flags. Each command, or group of related
//! commands, has a file or folder here with its own arguments, and [`common`] has what several of
//! them share. Doc comments on clap items are the `--help` text and the manual pages.
//!
//! Most commands are calls to the server's HTTP API through a [`Client`]. If the server is stopped,
//! the client opens its data in this process and calls the same routes, so a command behaves alike
//! either way. The server cannot start meanwhile, so the client must be released before any long
//! wait. Data goes to standard output, and messages to standard error.

mod append;
mod backup;
mod bundle;
mod check;
mod cluster;
mod command_line;
mod common;
mod demo;
mod feed;
mod help;
mod init;
mod invite;
mod key;
mod peer;
mod queue;
mod read;
mod receipt;
mod repair;
mod retention;
mod role;
mod serve;
mod status;
mod stream;
mod token;
mod verify;

use anyhow::Result;

use self::backup::RestoreArgs;
use self::cluster::ClusterCommand;
pub(crate) use self::command_line::Cli;
use self::command_line::Command;
use crate::base::failure::WrongUsage;
use crate::base::home::Home;
use crate::client::{Client, Target};

/// Runs the command to its end. A stopped server's data that it opened is closed again by then.
pub(crate) async fn run(cli: Cli) -> Result<()> {
    let Cli { command, dir, config, url, allow_cleartext, json } = cli;
    if url.is_some() && command.needs_directory() {
        let why = "this command works on a directory, not over HTTP; leave out --url";
        return Err(WrongUsage(why.into()).into());
    }
    let home = Home::new(dir, config);
    match command {
        Command::Demo(args) => demo::run(args).await,
        Command::Init(args) => init::run(&home, args, json),
        Command::Id => key::print_id(&home, json),
        Command::Serve(args) => serve::run(home, args).await,
        Command::Config(command) => check::run(&home, command, json).await,
        Command::Restore(RestoreArgs { file: Some(file), check, .. }) => {
            backup::restore(&home, file, check, json).await
        }
        Command::Cluster(ClusterCommand::Init(args)) => {
            cluster::init(&home, args, allow_cleartext, json).await
        }
        Command::Cluster(ClusterCommand::Join(args)) => {
            cluster::join(&home, args, allow_cleartext, json).await
        }
        Command::Completions(args) => help::completions(args),
        Command::Manpages(args) => help::manpages(args),
        command => {
            let token = std::env::var("TIDEPOST_TOKEN").ok().map(|token| token.trim().to_owned());
            let target = url.map_or(Target::Dir(home), |url| Target::Url { url, token });
            let mut client = Client::for_user(target, allow_cleartext)?;
            let result = run_with_client(&mut client, command, json).await;
            // The data is closed even if the command has failed, and the command's own error comes
            // first.
            let released = client.release().await;
            result.and(released)
        }
    }
}

/// Runs one of the commands that go through the API.
async fn run_with_client(client: &mut Client, command: Command, json: bool) -> Result<()> {
    match command {
        Command::Peer(command) => peer::run(client, command, json).await,
        Command::Invite(args) => invite::invite(client, args, json).await,
        Command::Join(args) => invite::join(client, args, json).await,
        Command::Key(command) => key::run(client, command, json).await,
        Command::Bundle(command) => bundle::run(client, command, json).await,
        Command::Token(command) => token::run(client, command, json).await,
        Command::Role(command) => role::run(client, command, json).await,
        Command::Create(args) => stream::create(client, args, json).await,
        Command::Append(args) => append::run(client, args, json).await,
        Command::Read(args) => read::run(client, args, json).await,
        Command::Feed(args) => feed::run(client, args).await,
        Command::Streams => stream::list(client, json).await,
        Command::Close(args) => stream::close(client, args, json).await,
        Command::Delete(args) => stream::delete(client, args, json).await,
        Command::Forget(args) => stream::forget(client, args, json).await,
        Command::Receipt(args) => receipt::run(client, args, json).await,
        Command::Status(args) => status::run(client, args, json).await,
        Command::Health => status::health(client, json).await,
        Command::Queue(command) => queue::run(client, command, json).await,
        Command::Verify(args) => verify::run(client, args, json).await,
        Command::Repair(args) => repair::run(client, args, json).await,
        Command::Restore(args) => backup::finish_recovery(client, args.discarding(), json).await,
        Command::Retire => retention::retire(client, json).await,
        Command::Trim(args) => retention::trim(client, args, json).await,
        Command::Cluster(command) => cluster::run(client, command, json).await,
        Command::Backup(args) => backup::save(client, args, json).await,
        Command::Demo(_)
        | Command::Init(_)
        | Command::Id
        | Command::Serve(_)
        | Command::Config(_)
        | Command::Completions(_)
        | Command::Manpages(_) => unreachable!("these need no API"),
    }
}
