//! How a command talks to a coordinator: a configured one, or one that runs inside the command.

pub mod admin;
pub mod agent_status;
pub mod data_dir;
pub mod due;
mod embedded;
pub mod follow;
pub mod invitation;
pub mod nearby;
pub mod remote;
pub mod replies;
mod session;
pub mod start;
pub mod unstored;

pub use self::session::{Need, Session};
