//! Why a coordinator cannot start, or has to stop.

use fleet_proto::ids::RunId;
use fleet_rpc::Address;

/// The classes of SQLSTATE for a wrong password, an unknown database, and a lack of rights.
const LASTING_SQL_STATES: [&str; 3] = ["28", "3D", "42"];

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
    #[error("the store failed: {0}. Check its free space, and that it can be reached and written")]
    Store(#[from] sqlx::Error),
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
                let state = error.code().unwrap_or_default();
                !LASTING_SQL_STATES
                    .iter()
                    .any(|class| state.starts_with(class))
            }
            Self::Store(sqlx::Error::Configuration(_) | sqlx::Error::Tls(_)) => false,
            other => matches!(other, Self::Store(_) | Self::StoreSilent | Self::Superseded),
        }
    }
}

/// Refuses a request because of what is wrong in it.
pub(crate) fn invalid_argument(why: impl ToString) -> tonic::Status {
    tonic::Status::invalid_argument(why.to_string())
}
