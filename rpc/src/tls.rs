//! A client's side of mutual TLS: whom it trusts, and the file with its key and certificate.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::{Arc, Once};
use std::time::Duration;
use std::{fmt, str::FromStr};

use fleet_platform::{unix_ms, write_private};
use fleet_proto::digest::{hex, sha256};
use rcgen::{CertificateParams, KeyPair};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::WebPkiSupportedAlgorithms;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{DigitallySignedStruct, NamedGroup, RootCertStore, SignatureScheme};
use tonic::transport::{ClientTlsConfig, Endpoint, Identity};

/// The name in every coordinator's certificate. The CA tells fleets apart, so any address may lead
/// to it.
pub const SERVER_NAME: &str = "coordinator.fleetctl";
const MAX_FILE_BYTES: u64 = 64 << 10;

/// Names a CA by the digest of its certificate.
#[derive(Clone, Debug, PartialEq)]
pub struct Pin(String);

impl Pin {
    /// The pin of a CA's certificate, given as DER.
    pub fn of(certificate: &[u8]) -> Self {
        Self(hex(&sha256(certificate)))
    }
}

/// The text is not a pin.
#[derive(Debug, thiserror::Error)]
#[error("a pin is sha256: and 64 hexadecimal digits")]
pub struct PinError;

impl FromStr for Pin {
    type Err = PinError;

    fn from_str(text: &str) -> Result<Self, PinError> {
        let digits = text
            .trim()
            .to_lowercase()
            .trim_start_matches("sha256:")
            .replace(':', "");
        let valid = digits.len() == 64 && digits.bytes().all(|byte| byte.is_ascii_hexdigit());
        valid.then_some(Self(digits)).ok_or(PinError)
    }
}

impl fmt::Display for Pin {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "sha256:{}", self.0)
    }
}

#[allow(
    deprecated,
    reason = "for its lack of a post-quantum key exchange, which docs/security.md states"
)]
/// The cryptography of every TLS connection that fleetctl makes or takes.
pub fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// Has this process's clients offer X25519 for the key exchange, which is as strong as the
/// certificates' keys. The provider's first choice is P-384, whose arithmetic is most of a
/// handshake's time, and after a restart a coordinator has to shake hands with its whole fleet.
fn prefer_x25519() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let mut provider = provider();
        provider
            .kx_groups
            .sort_by_key(|group| group.name() != NamedGroup::X25519);
        // tonic takes a provider only as the default of the whole process.
        provider.install_default().ok();
    });
}

fn algorithms() -> WebPkiSupportedAlgorithms {
    provider().signature_verification_algorithms
}

/// A coordinator sends its CA with its own certificate, so the pin is all that a newcomer needs.
impl ServerCertVerifier for Pin {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        others: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let unknown =
            || rustls::Error::General(format!("its CA is not the one with the pin {self}"));
        let own = ParsedCertificate::try_from(own)?;
        let mut roots = RootCertStore::empty();
        let authority = others.iter().find(|other| Self::of(other) == *self);
        roots.add(authority.ok_or_else(unknown)?.clone())?;
        rustls::client::verify_server_cert_signed_by_trust_anchor(
            &own,
            &roots,
            &[],
            now,
            algorithms().all,
        )?;
        rustls::client::verify_server_name(&own, name).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls12_signature(message, certificate, signature, &algorithms())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        rustls::crypto::verify_tls13_signature(message, certificate, signature, &algorithms())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        algorithms().supported_schemes()
    }
}

/// What a client needs to reach a coordinator over TLS.
#[derive(Clone)]
pub struct Tls {
    /// The CA that the coordinator must have.
    pub pin: Pin,
    /// A key, its certificate and the CA's, as PEM. Without it, a client can only enrol.
    pub identity: Option<String>,
}

impl Tls {
    /// Reads credentials from PEM. `None` if the text has no certificate yet.
    pub fn of(pem: String) -> Option<Self> {
        let authority = CertificateDer::pem_slice_iter(pem.as_bytes())
            .flatten()
            .skip(1)
            .last()?;
        Some(Self {
            pin: Pin::of(&authority),
            identity: Some(pem),
        })
    }

    /// Reads a credentials file. `None` if it is missing, or has no certificate yet.
    pub fn read(path: &Path) -> io::Result<Option<Self>> {
        read(path).map(Self::of)
    }

    /// Whether its certificate has expired, by this machine's clock.
    pub fn has_expired(&self) -> bool {
        let expired = |pem: &String| {
            let own = CertificateDer::from_pem_slice(pem.as_bytes()).ok()?;
            let (_, parsed) = x509_parser::parse_x509_certificate(&own).ok()?;
            let end = parsed.validity().not_after.timestamp();
            Some(end <= (unix_ms() / 1000) as i64)
        };
        self.identity.as_ref().and_then(expired).unwrap_or(false)
    }

    pub(crate) fn secure(
        &self,
        endpoint: Endpoint,
        handshake: Duration,
    ) -> Result<Endpoint, tonic::transport::Error> {
        prefer_x25519();
        let mut config = ClientTlsConfig::new()
            .domain_name(SERVER_NAME)
            .timeout(handshake);
        if let Some(pem) = &self.identity {
            config = config.identity(Identity::from_pem(pem, pem));
        }
        endpoint.tls_config_with_verifier(config, Arc::new(self.pin.clone()))
    }
}

/// The text of a credentials file, which is empty if there is no such file.
fn read(path: &Path) -> io::Result<String> {
    match File::open(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(String::new()),
        file => io::read_to_string(file?.take(MAX_FILE_BYTES)),
    }
}

/// A private key, which never leaves its machine.
pub struct Key(KeyPair);

impl Key {
    /// A new key, kept only in memory.
    pub fn generate() -> io::Result<Self> {
        KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
            .map(Self)
            .map_err(io::Error::other)
    }

    /// The key in that file, or a new one. That is saved before it is used, so that a crash while
    /// joining does not lock its owner out.
    pub fn at(path: &Path) -> io::Result<Self> {
        let pem = read(path)?;
        if pem.is_empty() {
            let key = Self::generate()?;
            write_private(path, key.0.serialize_pem().as_bytes())?;
            return Ok(key);
        }
        let key = KeyPair::from_pem(&pem)
            .map_err(|_| io::Error::other("it does not begin with a key"))?;
        Ok(Self(key))
    }

    /// Asks a CA for a certificate for this key. It is DER.
    pub fn signing_request(&self) -> io::Result<Vec<u8>> {
        let request = CertificateParams::default()
            .serialize_request(&self.0)
            .map_err(io::Error::other)?;
        Ok(request.der().to_vec())
    }

    /// Writes the key and its certificates as one credentials file.
    pub fn save_with(&self, certificates: &str, path: &Path) -> io::Result<Tls> {
        let pem = self.0.serialize_pem() + certificates;
        let tls = Tls::of(pem.clone())
            .ok_or_else(|| io::Error::other("the coordinator gave no certificate"))?;
        write_private(path, pem.as_bytes()).map(|()| tls)
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncReadExt;

    use super::*;

    #[tokio::test]
    async fn a_client_opens_its_handshake_with_an_x25519_key() {
        // An entry of TLS's key_share: the group's number, and then the length of its key.
        const X25519_SHARE: [u8; 4] = [0x00, 0x1d, 0x00, 0x20];
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = crate::Address::Tls(listener.local_addr().unwrap().to_string());
        let tls = Tls {
            pin: Pin::of(b""),
            identity: None,
        };
        tokio::spawn(async move { address.connect(Some(&tls)).await });

        let (mut stream, _) = listener.accept().await.unwrap();
        let mut record_header = [0; 5];
        stream.read_exact(&mut record_header).await.unwrap();
        let length = u16::from_be_bytes([record_header[3], record_header[4]]);
        let mut hello = vec![0; length.into()];
        stream.read_exact(&mut hello).await.unwrap();
        assert!(hello.windows(4).any(|bytes| bytes == X25519_SHARE));
    }
}
