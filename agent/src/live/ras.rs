//! Asks NCCL's RAS subsystem how far each rank of a job has come.
//!
//! Of `NCCL_RAS_ADDR` only the port is used. It is dialled only if the kernel shows that the job
//! listens on it, and that nothing else does.

use std::collections::BTreeSet;
use std::io;
use std::net::TcpStream;
use std::time::Duration;

use fleet_platform::listeners::{self, TcpListener};
use fleet_proto::gap::Kind;
use fleet_proto::{Collectives, Gap};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::time::timeout;

use super::blocking;
use super::launch::RAS_ADDRESS;
use super::process_table::Entry;

const USUAL_PORT: u16 = 28028;
/// RAS itself waits up to 10 s for ranks that do not answer.
const DEADLINE: Duration = Duration::from_secs(20);
/// The JSON has about 600 bytes for each rank of each communicator.
const MOST_BYTES: u64 = 64 << 20;

/// Asks once, and gives the answer as it came.
pub(super) async fn ask(entries: &[Entry]) -> Result<Vec<u8>, Gap> {
    let too_late = || Gap::new(Kind::RasFailed, "it did not answer in time");
    let entries = entries.to_vec();
    let asking = async {
        let connecting = blocking::within(DEADLINE, move || connect(&entries));
        let stream = connecting.await.ok_or_else(too_late)??;
        let status = read_status(stream).await;
        status.map_err(|error| Gap::new(Kind::RasFailed, error))
    };
    timeout(DEADLINE, asking).await.map_err(|_| too_late())?
}

/// Reads the answers, which follow each other.
pub(super) async fn read(answers: Vec<u8>) -> Result<Collectives, Gap> {
    let reading = blocking::within(DEADLINE, move || fleet_logs::live::read_ras(&answers));
    let outcome = reading.await;
    let outcome = outcome.ok_or_else(|| Gap::new(Kind::RasFailed, "its answer is too long"))?;
    let mut collectives = outcome.map_err(|error| Gap::new(Kind::RasFailed, error))?;
    if let Some(ranks) = &mut collectives.ranks {
        // They are most of a large job's answer, and each node says where its own ranks are.
        ranks.places.clear();
    }
    Ok(collectives)
}

fn connect(entries: &[Entry]) -> Result<TcpStream, Gap> {
    let none = || Gap::new(Kind::NoRas, "");
    let first = entries.first().ok_or_else(none)?;
    let port = port_in(first.variables.get(RAS_ADDRESS)).ok_or_else(none)?;
    let on_port = listeners::on_tcp_port(first.pid, port);
    let sockets: io::Result<Vec<BTreeSet<_>>> = entries
        .iter()
        .map(|entry| listeners::sockets_of(entry.pid))
        .filter(|listing| !matches!(listing, Err(error) if error.kind() == io::ErrorKind::NotFound))
        .collect();
    let is_the_jobs = |listener: &&TcpListener| {
        // Where the job's sockets may not be listed, its account has to do.
        let is_held = sockets.as_ref().map_or(true, |sockets| {
            sockets.iter().any(|held| held.contains(&listener.id))
        });
        is_held && listener.user_id == first.user_id
    };
    let listener = on_port.iter().find(is_the_jobs).ok_or_else(none)?;
    // NCCL shares its port, so the kernel could hand the connection to any of these.
    let mut at_address = on_port
        .iter()
        .filter(|other| other.address == listener.address);
    if !at_address.all(|other| is_the_jobs(&other)) {
        return Err(Gap::new(Kind::RasShared, ""));
    }
    listeners::connect_tcp(first.pid, listener).map_err(|error| Gap::new(Kind::RasFailed, error))
}

/// The port in `HOST:PORT` or `[IPV6]:PORT`.
fn port_in(address: Option<&str>) -> Option<u16> {
    match address {
        Some(address) => address.rsplit_once(':')?.1.parse().ok(),
        None => Some(USUAL_PORT),
    }
}

async fn read_status(stream: TcpStream) -> io::Result<Vec<u8>> {
    stream.set_nonblocking(true)?;
    let (from_ras, mut to_ras) = tokio::net::TcpStream::from_std(stream)?.into_split();
    let mut from_ras = BufReader::new(from_ras.take(MOST_BYTES));
    let mut exchange = async |command: &str| {
        to_ras.write_all(command.as_bytes()).await?;
        let mut line = Vec::new();
        from_ras.read_until(b'\n', &mut line).await?;
        io::Result::Ok(line)
    };
    let greeting = exchange("CLIENT PROTOCOL 2\n").await?;
    if !greeting.starts_with(b"SERVER PROTOCOL") {
        return Err(io::Error::other("something else listens on its port"));
    }
    // Before 2.28.7, NCCL answers this with an error, and then gives its status as text.
    exchange("SET FORMAT json\n").await?;
    let mut status = exchange("VERBOSE STATUS\n").await?;
    from_ras.read_to_end(&mut status).await?;
    if from_ras.get_ref().limit() == 0 {
        let reason = format!("its answer has over {} MiB", MOST_BYTES >> 20);
        return Err(io::Error::other(reason));
    }
    Ok(status)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_port_of_the_jobs_address_counts() {
        assert_eq!(port_in(None), Some(USUAL_PORT));
        assert_eq!(port_in(Some("localhost:4000")), Some(4000));
        assert_eq!(port_in(Some("[::1]:4000")), Some(4000));
        assert_eq!(port_in(Some("localhost")), None);
        assert_eq!(port_in(Some("localhost:99999")), None);
    }
}
