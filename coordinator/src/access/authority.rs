//! The CA, which is the coordinator's own or a site's, and the certificates that it signs.

use std::time::Duration;

use fleet_proto::digest::{hex, sha256};
use fleet_rpc::tls::{Pin, SERVER_NAME};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateSigningRequestParams, DistinguishedName,
    DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData,
    SanType,
};
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::server::ParsedCertificate;
use tonic::Status;
use tonic::transport::{Certificate, Identity, ServerTlsConfig};

use crate::Error;

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
const DAY: Duration = Duration::from_secs(24 * 3600);
/// Some browsers refuse a certificate that lasts over 825 days.
const WEB_LIFETIME_DAYS: u32 = 820;
const SERIAL_BYTES: usize = 16;

/// A CA's key and certificate.
pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    /// Its certificate, as PEM.
    pub certificate: String,
    /// The digest by which a newcomer recognises that certificate.
    pub pin: Pin,
}

/// A public key whose holder has signed a request for a certificate.
pub(super) struct Applicant(rcgen::PublicKey);

impl Applicant {
    /// Checks the signature of a request in DER. Nothing but the key is taken from it.
    pub(super) fn of(signing_request: &[u8]) -> Result<Self, Status> {
        match CertificateSigningRequestParams::from_der(&signing_request.into()) {
            Ok(request) => Ok(Self(request.public_key)),
            Err(error) => Err(Status::invalid_argument(format!(
                "the signing request: {error}"
            ))),
        }
    }

    pub(super) fn key_id(&self) -> String {
        hex(&sha256(&self.0.subject_public_key_info()))
    }
}

/// The id of a certificate's key, which is what [`Applicant::key_id`] gave for that key.
pub(super) fn key_id(certificate: &CertificateDer<'_>) -> Option<String> {
    let parsed = ParsedCertificate::try_from(certificate).ok()?;
    Some(hex(&sha256(&parsed.subject_public_key_info())))
}

impl Authority {
    /// Makes a new CA, and returns its key and its certificate as PEM.
    pub fn generate() -> Result<String, Error> {
        let key = new_key()?;
        let mut params = params_for("fleetctl CA");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Ok(key.serialize_pem() + &params.self_signed(&key)?.pem())
    }

    /// Reads a CA from the first key and the first certificate in a PEM text.
    pub fn of(pem: &str) -> Result<Self, Error> {
        let unusable = |why: &str| Error::Authority(why.into());
        let damaged = || unusable("its certificate is damaged");
        let Some(certificate) = first_block(pem, "CERTIFICATE") else {
            return Err(unusable("it has no PEM certificate"));
        };
        let Some(key) = first_block(pem, "PRIVATE KEY") else {
            return Err(unusable(
                "its key must be PKCS #8 with no password, as `openssl pkey` writes it",
            ));
        };
        let der = CertificateDer::from_pem_slice(certificate.as_bytes()).map_err(|_| damaged())?;
        let (_, parsed) = x509_parser::parse_x509_certificate(&der).map_err(|_| damaged())?;
        let key = KeyPair::from_pem(&key)?;

        if !parsed.is_ca() {
            return Err(unusable("its certificate is not a CA's"));
        }
        if !parsed.validity().is_valid() {
            return Err(unusable("its certificate has expired, or is not yet valid"));
        }
        if *parsed.public_key().subject_public_key.data != *key.public_key_raw() {
            return Err(unusable("the key is not that of the certificate"));
        }
        Ok(Self {
            issuer: Issuer::from_ca_cert_der(&der, key)?,
            pin: Pin::of(&der),
            certificate,
        })
    }

    /// The gRPC server's TLS, with a new key that lives in this process alone.
    pub fn server(&self) -> Result<ServerTlsConfig, Error> {
        let key = new_key()?;
        let mut params = params_for(SERVER_NAME);
        params.subject_alt_names = vec![SanType::DnsName(SERVER_NAME.try_into()?)];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let chain = self.chain(&params, &key)?;
        Ok(ServerTlsConfig::new()
            .identity(Identity::from_pem(chain, key.serialize_pem()))
            .client_ca_root(Certificate::from_pem(&self.certificate))
            // A client with no certificate has to get in to enrol. The other services refuse it.
            .client_auth_optional(true)
            .timeout(HANDSHAKE_DEADLINE))
    }

    /// A new key and its chain, as PEM, for the web pages under those host names.
    pub fn web_identity(&self, names: Vec<String>) -> Result<String, Error> {
        let key = new_key()?;
        let mut params = params_for(SERVER_NAME);
        params.subject_alt_names = CertificateParams::new(names)?.subject_alt_names;
        // From 3.13 on, Python refuses a certificate without it.
        params.use_authority_key_identifier_extension = true;
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let unix_epoch = rcgen::date_time_ymd(1970, 1, 1);
        let now = unix_epoch + Duration::from_millis(fleet_platform::unix_ms());
        params.not_before = now - DAY;
        params.not_after = params.not_before + WEB_LIFETIME_DAYS * DAY;
        Ok(key.serialize_pem() + &self.chain(&params, &key)?)
    }

    /// Signs a client's certificate, and returns its chain. It can never serve as a server's or a
    /// CA's.
    pub(super) fn sign(
        &self,
        applicant: &Applicant,
        name: &str,
        expires_unix_ms: u64,
    ) -> Result<String, Error> {
        let mut params = params_for(name);
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        let unix_epoch = rcgen::date_time_ymd(1970, 1, 1);
        params.not_after = unix_epoch + Duration::from_millis(expires_unix_ms);
        params.serial_number = Some(super::random::<SERIAL_BYTES>()?.to_vec().into());
        self.chain(&params, &applicant.0)
    }

    /// A new certificate for a key, followed by the CA's own, as PEM.
    fn chain(&self, params: &CertificateParams, key: &impl PublicKeyData) -> Result<String, Error> {
        Ok(params.signed_by(key, &self.issuer)?.pem() + &self.certificate)
    }
}

/// rcgen makes a certificate valid from 1975, so a node whose clock is behind still joins.
fn params_for(common_name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params
        .distinguished_name
        .push(DnType::CommonName, common_name);
    params
}

fn new_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)
}

/// The first PEM block with that label, from its BEGIN line to its END line.
fn first_block(pem: &str, label: &str) -> Option<String> {
    let begin = format!("-----BEGIN {label}-----");
    let end = format!("-----END {label}-----");
    let (_, after_begin) = pem.split_once(&begin)?;
    let (body, _) = after_begin.split_once(&end)?;
    Some(format!("{begin}{body}{end}\n"))
}
