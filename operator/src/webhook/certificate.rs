//! The webhook's self-signed certificates: how they are issued, stored and chosen.
//!
//! A Secret holds every certificate that has not expired, oldest first, as a JSON list. That is a
//! stored format, which every later release must read.

use anyhow::Result;
use k8s_openapi::{ByteString, api::core::v1::Secret};
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair};
use serde::{Deserialize, Serialize};
use time::OffsetDateTime;

/// The Secret's key. Its name carries the version of the format.
const SECRET_KEY: &str = "certificates.v1.json";
/// How many seconds an API server's clock may be behind ours.
const MAX_CLOCK_SKEW: i64 = 3600;

/// A certificate and its private key, as PEM. Times are Unix seconds.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct Certificate {
    pub issued: i64,
    pub expires: i64,
    #[serde(rename = "certificate")]
    pub pem: String,
    #[serde(rename = "key")]
    pub key_pem: String,
}

impl Certificate {
    /// Issues a self-signed certificate that lasts `lifetime` seconds.
    pub fn issue(host: &str, now: i64, lifetime: i64) -> Result<Self> {
        let mut params = CertificateParams::new([host.to_owned()])?;
        params
            .distinguished_name
            .push(DnType::CommonName, format!("tranche-webhook-{now}"));
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.not_before = OffsetDateTime::from_unix_timestamp(now - MAX_CLOCK_SKEW)?;
        params.not_after = OffsetDateTime::from_unix_timestamp(now + lifetime)?;
        let key = KeyPair::generate()?;
        Ok(Self {
            issued: now,
            expires: now + lifetime,
            pem: params.self_signed(&key)?.pem(),
            key_pem: key.serialize_pem(),
        })
    }

    pub fn lifetime(&self) -> i64 {
        self.expires - self.issued
    }

    /// Whether half of the certificate's lifetime has passed, or half of the configured one if that
    /// is shorter.
    pub fn needs_successor(&self, now: i64, configured_lifetime: i64) -> bool {
        now - self.issued >= self.lifetime().min(configured_lifetime) / 2
    }
}

/// The certificates in a Secret. Data that cannot be read counts as none, and so gets replaced.
pub fn load(secret: &Secret) -> Vec<Certificate> {
    let Some(bytes) = secret.data.as_ref().and_then(|data| data.get(SECRET_KEY)) else {
        return Vec::new();
    };
    serde_json::from_slice(&bytes.0).unwrap_or_default()
}

pub fn store(secret: &mut Secret, certificates: &[Certificate]) -> Result<()> {
    let bytes = ByteString(serde_json::to_vec(certificates)?);
    secret
        .data
        .get_or_insert_default()
        .insert(SECRET_KEY.into(), bytes);
    Ok(())
}

/// The newest certificate that every API server has had time to trust, or else the oldest.
///
/// That time is a quarter of the shortest lifetime involved, so it is over before any earlier
/// certificate expires.
pub fn to_serve(
    certificates: &[Certificate],
    now: i64,
    configured_lifetime: i64,
) -> Option<&Certificate> {
    let lifetimes = certificates.iter().map(Certificate::lifetime);
    let trust_delay = lifetimes.fold(configured_lifetime, i64::min) / 4;
    certificates
        .iter()
        .rfind(|certificate| now - certificate.issued >= trust_delay)
        .or(certificates.first())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_successor_takes_over_in_time_whatever_the_lifetime_has_become() {
        for (before, after) in [(100, 100), (100, 100_000), (100_000, 100)] {
            let all = [(0, before), (50, after)]
                .map(|(now, life)| Certificate::issue("host", now, life).unwrap());
            let served = |now| to_serve(&all, now, after).unwrap().issued;
            assert_eq!((served(74), served(75)), (0, 50));
        }
    }

    #[test]
    fn version_1_of_the_secret_is_read_and_written() {
        let text = r#"[{"issued":1,"expires":2,"certificate":"c","key":"k"}]"#;
        let stored = Secret {
            data: Some([("certificates.v1.json".into(), ByteString(text.into()))].into()),
            ..Secret::default()
        };
        let mut written = Secret::default();
        store(&mut written, &load(&stored)).unwrap();
        assert_eq!(written, stored);
    }
}
