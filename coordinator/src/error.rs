//! Why a coordinator cannot start, or has to stop.

use std::path::PathBuf;

use fleet_proto::ids::RunId;
use fleet_rpc::Address;
use sqlx::error::DatabaseError;
use sqlx::sqlite::SqliteError;

/// The classes of SQLSTATE for a wrong password, an unknown database, and a lack of rights.
const LASTING_SQL_STATES: [&str; 3] = ["28", "3D", "42"];

/// SQLITE_CORRUPT and SQLITE_NOTADB. They are the lowest byte of an extended code.
const SQLITE_DAMAGE_CODES: [u32; 2] = [11, 26];
/// PostgreSQL's data_corrupted and index_corrupted.
const POSTGRES_DAMAGE_STATES: [&str; 2] = ["XX001", "XX002"];
/// Our driver always sends this setting when it connects, and PgBouncer by default refuses it.
const STARTUP_PARAMETER: &str = "extra_float_digits";

const AFTER_DAMAGE: &str = "Restore it from a backup, or choose another --data-dir";

/// A failure of the coordinator itself. A refused request is a `tonic::Status`.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A listener could not be opened.
    #[error("cannot listen on {address}: {reason}")]
    Listen {
        /// Where it was to listen.
        address: Address,
        /// What the system said.
        reason: String,
    },
    /// The database refused a statement, or cannot be reached.
    #[error("the store failed: {0}. {advice}", advice = advice_on(.0))]
    Store(#[from] sqlx::Error),
    /// The file of an SQLite store is there, and has none of our tables.
    #[error(
        "{} is empty, or is not fleetctl's store. Restore it from a backup. To start with no \
         history and a new CA, delete it",
        .0.display()
    )]
    NoStore(PathBuf),
    /// A store was not copied, for this reason.
    #[error("{0}")]
    Transfer(String),
    /// The database gave no answer in time.
    #[error("the database does not answer")]
    StoreSilent,
    /// Another coordinator has raised the store's epoch.
    #[error("another coordinator has taken over")]
    Superseded,
    /// A stored message cannot be decoded.
    #[error("the store holds a damaged record: {0}. {AFTER_DAMAGE}")]
    Damaged(#[from] prost::DecodeError),
    /// A device's stored state cannot be decoded.
    #[error("the store holds a damaged record: {0}. {AFTER_DAMAGE}")]
    DamagedJson(#[from] serde_json::Error),
    /// The web port could not be served.
    #[error("cannot serve the pages: {0}")]
    Web(String),
    /// The store has this version of the schema, which is above ours.
    #[error(
        "the store has schema {0}, which a newer fleetctl wrote. Upgrade, or choose another store"
    )]
    NewerStore(i64),
    /// The CA is missing or unfit.
    #[error("cannot use the CA: {0}")]
    Authority(String),
    /// A certificate could not be read or made.
    #[error("cannot use the CA: {0}")]
    Certificate(#[from] rcgen::Error),
    /// The thread that judged this run panicked.
    #[error("run {0} could not be judged, which is a bug in fleetctl")]
    Judging(RunId),
    /// A thread of the reconciler panicked.
    #[error("the fleet's state could not be acted on, which is a bug in fleetctl")]
    Reconciler,
    /// The gRPC server could not be set up, or stopped.
    #[error("the gRPC server failed: {0}")]
    Server(#[from] tonic::transport::Error),
    /// The reflection service could not be set up.
    #[error("the gRPC server failed: {0}")]
    Reflection(#[from] tonic_reflection::server::Error),
}

impl Error {
    /// Whether waiting for a shared database may mend it. A wrong password, database or URL stays
    /// wrong.
    pub fn may_pass(&self) -> bool {
        match self {
            Self::Store(sqlx::Error::Database(error)) => {
                !is_lasting(&**error) && !is_poolers_refusal(&**error)
            }
            Self::Store(sqlx::Error::Configuration(_) | sqlx::Error::Tls(_)) => false,
            other => matches!(other, Self::Store(_) | Self::StoreSilent | Self::Superseded),
        }
    }
}

/// What to do about a database's error.
fn advice_on(error: &sqlx::Error) -> &'static str {
    match error {
        sqlx::Error::Database(error) if is_damage(&**error) => {
            "It is damaged. Restore it from a backup, and keep the damaged one until that works"
        }
        sqlx::Error::Database(error) if is_poolers_refusal(&**error) => {
            "In pgbouncer.ini, set `ignore_startup_parameters = extra_float_digits`, and keep \
             `pool_mode = session`"
        }
        sqlx::Error::Database(error) if is_lasting(&**error) => {
            "Check the database's name, the user, its password and its rights"
        }
        sqlx::Error::Configuration(_) => "Check the database's URL",
        _ => "Check its free space, and that it can be reached and written",
    }
}

fn is_sqlites(error: &dyn DatabaseError) -> bool {
    error.as_error().is::<SqliteError>()
}

fn is_damage(error: &dyn DatabaseError) -> bool {
    let code = error.code().unwrap_or_default();
    if is_sqlites(error) {
        let extended: u32 = code.parse().unwrap_or_default();
        return SQLITE_DAMAGE_CODES.contains(&(extended & 0xFF));
    }
    POSTGRES_DAMAGE_STATES.contains(&&*code)
}

fn is_poolers_refusal(error: &dyn DatabaseError) -> bool {
    error.message().contains(STARTUP_PARAMETER)
}

/// Whether PostgreSQL has refused the login or the statement for good.
fn is_lasting(error: &dyn DatabaseError) -> bool {
    let state = error.code().unwrap_or_default();
    let is_in_class = |class: &&str| state.starts_with(class);
    !is_sqlites(error) && LASTING_SQL_STATES.iter().any(is_in_class)
}

/// Refuses a request because of what is wrong in it.
pub(crate) fn invalid_argument(why: impl ToString) -> tonic::Status {
    tonic::Status::invalid_argument(why.to_string())
}
