//! The CA: the coordinator's own, or a site's.

use std::time::Duration;

use fleet_proto::digest::{hex, sha256};
use fleet_rpc::tls::{Pin, SERVER_NAME};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DistinguishedName,
    DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use tonic::Status;
use tonic::transport::{Certificate, Identity, ServerTlsConfig};

use crate::Error;

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);

pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    /// As PEM.
    pub certificate: String,
    pub pin: Pin,
}

/// A key whose holder has signed a request.
pub struct Applicant(rcgen::PublicKey);

impl Applicant {
    pub fn of(signing_request: &[u8]) -> Result<Self, Status> {
        let request = CertificateSigningRequestParams::from_der(&signing_request.into());
        request
            .map(|it| Self(it.public_key))
            .map_err(|error| Status::invalid_argument(format!("the signing request: {error}")))
    }

    pub fn key_id(&self) -> String {
        hex(&sha256(&self.0.subject_public_key_info()))
    }
}

pub fn key_id(certificate: &CertificateDer<'_>) -> Option<String> {
    Some(hex(&sha256(
        &rustls::server::ParsedCertificate::try_from(certificate)
            .ok()?
            .subject_public_key_info(),
    )))
}

/// It is valid from 1975, so that a node whose clock is behind still joins.
fn named(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

impl Authority {
    /// A key and its certificate, as PEM.
    pub fn generate() -> Result<String, Error> {
        let key = new_key()?;
        let mut params = named("fleetctl CA");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Ok(key.serialize_pem() + &params.self_signed(&key)?.pem())
    }

    /// From the first key and the first certificate in the text.
    pub fn of(pem: &str) -> Result<Self, Error> {
        let wrong = |why: &str| Error::Authority(why.into());
        let block = |label: &str| {
            let start = pem.find(&format!("-----BEGIN {label}-----"))?;
            let end = format!("-----END {label}-----");
            Some(format!("{}{end}\n", pem[start..].split_once(&end)?.0))
        };
        let certificate = block("CERTIFICATE").ok_or_else(|| wrong("it has no PEM certificate"))?;
        let key = block("PRIVATE KEY").ok_or_else(|| {
            wrong("its key must be PKCS #8 with no password, as `openssl pkey` writes it")
        })?;
        let der = CertificateDer::from_pem_slice(certificate.as_bytes())
            .map_err(|_| wrong("its certificate is damaged"))?;
        let (_, parsed) = x509_parser::parse_x509_certificate(&der)
            .map_err(|_| wrong("its certificate is damaged"))?;
        let key = KeyPair::from_pem(&key)?;
        match () {
            () if !parsed.is_ca() => Err(wrong("its certificate is not a CA's")),
            () if !parsed.validity().is_valid() => {
                Err(wrong("its certificate has expired, or is not yet valid"))
            }
            () if *parsed.public_key().subject_public_key.data != *key.public_key_raw() => {
                Err(wrong("the key is not that of the certificate"))
            }
            () => Ok(Self {
                issuer: Issuer::from_ca_cert_der(&der, key)?,
                pin: Pin::of(&der),
                certificate,
            }),
        }
    }

    /// With a new key, which lives in this process alone. A client with no certificate gets in only to enrol.
    pub fn server(&self) -> Result<ServerTlsConfig, Error> {
        let key = new_key()?;
        let mut params = named(SERVER_NAME);
        params.subject_alt_names = vec![rcgen::SanType::DnsName(SERVER_NAME.try_into()?)];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = params.signed_by(&key, &self.issuer)?.pem() + &self.certificate;
        Ok(ServerTlsConfig::new()
            .identity(Identity::from_pem(chain, key.serialize_pem()))
            .client_ca_root(Certificate::from_pem(&self.certificate))
            .client_auth_optional(true)
            .timeout(HANDSHAKE_DEADLINE))
    }

    /// A new key and its chain, as PEM, for the web pages under those names.
    pub fn web_identity(&self, names: Vec<String>) -> Result<String, Error> {
        const DAY: Duration = Duration::from_secs(24 * 3600);
        let key = new_key()?;
        let mut params = named(SERVER_NAME);
        params.subject_alt_names = CertificateParams::new(names)?.subject_alt_names;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Some browsers refuse one that lasts over 825 days.
        params.not_before = rcgen::date_time_ymd(1970, 1, 1)
            + Duration::from_millis(fleet_platform::unix_ms())
            - DAY;
        params.not_after = params.not_before + 820 * DAY;
        Ok(key.serialize_pem() + &params.signed_by(&key, &self.issuer)?.pem() + &self.certificate)
    }

    /// The new certificate and the CA's. It is for a client alone, whatever the request asked for.
    pub fn sign(
        &self,
        applicant: &Applicant,
        name: &str,
        expires_unix_ms: u64,
    ) -> Result<String, Error> {
        let mut params = named(name);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params.not_after =
            rcgen::date_time_ymd(1970, 1, 1) + Duration::from_millis(expires_unix_ms);
        params.serial_number = Some(super::random::<16>()?.to_vec().into());
        Ok(params.signed_by(&applicant.0, &self.issuer)?.pem() + &self.certificate)
    }
}
