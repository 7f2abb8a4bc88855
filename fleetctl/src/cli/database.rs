//! Checks the URL of a PostgreSQL database.

use anyhow::{Context, Result, ensure};
use fleet_coordinator::Database;

/// The database at `url`, which came from `flag` or from its `variable`.
///
/// No error repeats the URL, since it may hold a password.
pub fn postgres(url: &str, flag: &str, variable: &str) -> Result<Database> {
    let after_scheme = url
        .strip_prefix("postgres://")
        .or(url.strip_prefix("postgresql://"))
        .with_context(|| format!("{flag} takes postgres://USER@HOST/NAME"))?;
    ensure!(
        !(has_password(after_scheme) && is_on_command_line(url)),
        "every user of this machine can read a password in an argument: put it in PGPASSWORD, or \
         the URL in {variable}"
    );
    ensure!(
        !has_several_hosts(after_scheme),
        "{flag} takes one host, and not a list. Give a name or a proxy that always leads to the \
         primary server"
    );
    Ok(Database::Postgres(url.into()))
}

/// A password is either a parameter or part of `USER:PASSWORD@`.
fn has_password(url_after_scheme: &str) -> bool {
    let in_user_part = url_after_scheme
        .rsplit_once('@')
        .is_some_and(|(user, _)| user.contains(':'));
    in_user_part || url_after_scheme.contains("password=")
}

fn is_on_command_line(text: &str) -> bool {
    std::env::args_os().any(|argument| argument.to_string_lossy().contains(text))
}

/// libpq takes a list of hosts, before the path or in parameters. Our driver does not.
fn has_several_hosts(url_after_scheme: &str) -> bool {
    let (location, parameters) = url_after_scheme
        .split_once('?')
        .unwrap_or((url_after_scheme, ""));
    let after_user = location.rsplit('@').next().unwrap_or_default();
    let hosts = after_user.split('/').next().unwrap_or_default();
    let is_list = |parameter: &str| {
        matches!(
            parameter.split_once('='),
            Some(("host" | "hostaddr" | "port", value)) if value.contains(',')
        )
    };
    hosts.contains(',') || parameters.split('&').any(is_list)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_of_hosts_is_told_from_other_commas() {
        for list in [
            "a:5432,b:5432/fleet",
            "ann@a,b/fleet",
            "ann@[::1],[::2]",
            "/fleet?sslmode=require&host=a,b",
        ] {
            assert!(has_several_hosts(list), "{list}");
        }
        for one in [
            "ann:x,y@db/fleet",
            "db/a,b",
            "db/fleet?options=-csearch_path=a,b",
        ] {
            assert!(!has_several_hosts(one), "{one}");
        }
    }
}
