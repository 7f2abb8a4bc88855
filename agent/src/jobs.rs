//! Whether an agent runs users' jobs, and as whom.

use nix::unistd::{Uid, User};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

#[derive(Clone, Default)]
pub enum Jobs {
    #[default]
    Refused,
    AsItself,
    As(String),
}

pub fn own_user_name() -> String {
    User::from_uid(Uid::effective())
        .ok()
        .flatten()
        .map_or_else(|| format!("uid {}", Uid::effective()), |user| user.name)
}

impl Jobs {
    /// For a standing agent, which runs other people's commands.
    pub fn allowed(user: Option<&str>) -> Result<Self, String> {
        let find = |name| {
            User::from_name(name)
                .ok()
                .flatten()
                .ok_or(format!("there is no user {name} on this node"))
        };
        let jobs = match (user.map(find).transpose()?, Uid::effective()) {
            (None, own) if own.is_root() => {
                return Err("this agent is root, so say with --job-user who runs the jobs. `--job-user root` keeps root".into());
            }
            (Some(user), own) if user.uid != own && !own.is_root() => {
                return Err(format!("only root can run jobs as {}", user.name));
            }
            (Some(user), own) if user.uid != own => Self::As(user.name),
            _ => Self::AsItself,
        };
        // A job of the same account can then read neither the agent's memory nor its environment.
        set_dumpable_behavior(DumpableBehavior::NotDumpable)
            .map(|()| jobs)
            .map_err(|error| error.to_string())
    }

    /// Empty if none are run.
    pub fn user_name(&self) -> String {
        match self {
            Self::Refused => String::new(),
            Self::AsItself => own_user_name(),
            Self::As(name) => name.clone(),
        }
    }
}
