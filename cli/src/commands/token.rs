//! `ebbtide token`

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use ebbtide_proto::Word;
use ebbtide_proto::v1::{self, IssueTokenRequest, ListTokensRequest, RevokeTokenRequest};
use itertools::Itertools;
use serde_json::json;
use tempfile::NamedTempFile;

use super::Global;
use crate::output::{self, Table};
use crate::{client, time};

/// Give other people and tools access to this instance, and take it back
#[derive(clap::Args)]
#[command(after_help = "Example:\n  ebbtide token issue facilities --role staff --out staff.token")]
pub struct Args {
    #[command(subcommand)]
    action: Action,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Write a new token to a file that only you can read; its holder names it with --token-file
    #[command(
        after_help = "Example:\n  ebbtide token issue grafana --role viewer --out viewer.token"
    )]
    Issue {
        /// Whose it is
        name: String,
        /// What it may do
        #[arg(long)]
        role: Role,
        /// A file that does not exist yet
        #[arg(long, value_name = "FILE")]
        out: PathBuf,
    },
    /// List the tokens that are valid
    #[command(after_help = "Example:\n  ebbtide token list")]
    List,
    /// Make a token invalid at once
    #[command(after_help = "Example:\n  ebbtide token revoke grafana")]
    Revoke {
        /// As `ebbtide token list` shows it
        name: String,
    },
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Role {
    /// Everything
    Admin,
    /// Run jobs under the manager's account, which makes it as good as that account
    Submitter,
    /// Feed signals and restrictions, and see no job
    Staff,
    /// See all but logs, and change nothing
    Viewer,
}

impl From<Role> for v1::Role {
    fn from(role: Role) -> Self {
        match role {
            Role::Admin => Self::Admin,
            Role::Submitter => Self::Submitter,
            Role::Staff => Self::Staff,
            Role::Viewer => Self::Viewer,
        }
    }
}

pub fn run(args: Args, global: &Global) -> anyhow::Result<ExitCode> {
    client::block_on(async {
        match args.action {
            Action::Issue { name, role, out } => issue(&name, role.into(), &out, global).await,
            Action::List => list(global).await,
            Action::Revoke { name } => revoke(&name, global).await,
        }
    })?;
    Ok(ExitCode::SUCCESS)
}

async fn issue(name: &str, role: v1::Role, out: &Path, global: &Global) -> anyhow::Result<()> {
    // The secret is shown only once, so its file is made first.
    let shown = out.display();
    ensure!(!out.exists(), "{shown} exists already; give --out another name");
    let mut file = NamedTempFile::new_in(out.parent().unwrap_or(out))
        .with_context(|| format!("cannot create {shown}"))?;
    let request = IssueTokenRequest { name: name.into(), role: role.into() };
    let secret = global.control().await?.issue_token(request).await?.into_inner().secret;
    writeln!(file, "{secret}")
        .and_then(|()| Ok(file.persist_noclobber(out)?))
        .with_context(|| format!("cannot write {shown}; revoke `{name}` and issue it again"))?;
    let role = role.word();
    if global.json {
        return output::json(&json!({ "name": name, "role": role, "file": shown.to_string() }));
    }
    output::print(output::plain(&format!("The {role} token `{name}` is in {shown}.")))
}

async fn list(global: &Global) -> anyhow::Result<()> {
    let tokens =
        global.control().await?.list_tokens(ListTokensRequest {}).await?.into_inner().tokens;
    if global.json {
        let tokens = tokens.iter().map(|token| {
            let issued_at = time::rfc3339(token.issued_at);
            json!({ "name": token.name, "role": token.role().word(), "issued_at": issued_at })
        });
        return output::json(&tokens.collect_vec());
    }
    if tokens.is_empty() {
        output::note("No token has been issued. The admin's own is in the state folder.");
        return Ok(());
    }
    let mut table = Table::new(["NAME", "ROLE", "ISSUED"]);
    for token in &tokens {
        let issued = output::or_dash(token.issued_at.map(time::from_wire).map(time::brief));
        table.row([&token.name, &token.role().word(), &issued]);
    }
    output::print(table)
}

async fn revoke(name: &str, global: &Global) -> anyhow::Result<()> {
    global.control().await?.revoke_token(RevokeTokenRequest { name: name.into() }).await?;
    if global.json {
        output::json(&json!({ "name": name }))
    } else {
        output::print(format_args!("The token `{}` is revoked.", output::plain(name)))
    }
}
