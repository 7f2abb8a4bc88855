//! TLS for the pages, which they have unless they are on loopback.

use std::sync::Arc;

use fleet_rpc::tls::{SERVER_NAME, provider};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use tokio_rustls::TlsAcceptor;

use super::WebSettings;
use super::visitor::host_of;
use crate::Error;
use crate::access::Authority;

/// Sets up TLS with the operator's certificate, or else with a new one that the fleet's CA signs.
pub(super) fn acceptor(
    settings: &WebSettings,
    authority: &Authority,
) -> Result<TlsAcceptor, Error> {
    let identity = match &settings.identity {
        Some(identity) => identity.clone(),
        None => authority.web_identity(server_names(settings))?,
    };
    let config = server_config(authority, &identity)
        .map_err(|error| Error::Web(format!("--web-cert and --web-key: {error}")))?;
    Ok(Arc::new(config).into())
}

/// The names by which a client may know this server.
fn server_names(settings: &WebSettings) -> Vec<String> {
    let host_name = settings.host_name.as_str();
    let short_name = host_name.split('.').next().unwrap_or_default();
    [
        host_name,
        short_name,
        host_of(&settings.listen),
        "localhost",
        SERVER_NAME,
    ]
    .into_iter()
    .filter(|name| !name.is_empty() && name.is_ascii())
    .map(String::from)
    .collect()
}

/// A client may show a certificate from the fleet's CA. It need not, since it may have a token.
fn server_config(
    authority: &Authority,
    identity: &str,
) -> Result<rustls::ServerConfig, Box<dyn std::error::Error>> {
    let provider = Arc::new(provider());
    let mut roots = rustls::RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(
        authority.certificate.as_bytes(),
    )?)?;
    let client_verifier =
        WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
            .allow_unauthenticated()
            .build()?;
    let chain = CertificateDer::pem_slice_iter(identity.as_bytes()).collect::<Result<_, _>>()?;
    let key = PrivateKeyDer::from_pem_slice(identity.as_bytes())?;
    let config = rustls::ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(client_verifier)
        .with_single_cert(chain, key)?;
    Ok(config)
}
