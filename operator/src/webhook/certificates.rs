//! The webhook's certificates, which the replicas issue and renew among themselves.
//!
//! A Secret holds every certificate that has not expired, and the API server is told to trust all
//! of them. A new one is added when the last is half spent, and served only once every API server
//! has had time to hear of it. Each step can be repeated by any replica.
//!
//! A Secret that has been deleted is put back as it last was, so that no call fails meanwhile.
//!
//! With `--tls-secret`, they only serve what another program has put there.

use std::{convert::Infallible, fmt::Debug, sync::atomic::Ordering::Relaxed, time::Duration};

use anyhow::{Context, Result};
use axum_server::tls_rustls::RustlsConfig;
use k8s_openapi::{
    ByteString,
    api::{
        admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
        core::v1::Secret,
    },
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams, PostParams},
};
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, KeyPair};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;
use time::OffsetDateTime;

use crate::{Options, metrics::Metrics};

/// The Secret's key. Its name carries the version of its format.
const KEY: &str = "certificates.v1.json";
const SHORTEST_LIFETIME: Duration = Duration::from_secs(20);
const LONGEST_LIFETIME: Duration = Duration::from_hours(24 * 3650);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// How far behind ours an API server's clock may be, in seconds.
const CLOCK_SKEW: i64 = 3600;

/// Reads `--certificate-lifetime`.
pub fn parse_lifetime(text: &str) -> Result<Duration, String> {
    let lifetime = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    let sensible = (SHORTEST_LIFETIME..=LONGEST_LIFETIME).contains(&lifetime);
    sensible
        .then_some(lifetime)
        .ok_or_else(|| "write a time from 20s to 3650days".into())
}

/// A self-signed certificate. Times are Unix seconds.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
struct Issued {
    issued: i64,
    expires: i64,
    certificate: String,
    key: String,
}

impl Issued {
    fn new(host: &str, now: i64, lifetime: i64) -> Result<Self> {
        let mut params = CertificateParams::new([host.to_owned()])?;
        params
            .distinguished_name
            .push(DnType::CommonName, format!("tranche-webhook-{now}"));
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.not_before = OffsetDateTime::from_unix_timestamp(now - CLOCK_SKEW)?;
        params.not_after = OffsetDateTime::from_unix_timestamp(now + lifetime)?;
        let key = KeyPair::generate()?;
        let certificate = params.self_signed(&key)?.pem();
        Ok(Self {
            issued: now,
            expires: now + lifetime,
            certificate,
            key: key.serialize_pem(),
        })
    }

    fn lifetime(&self) -> i64 {
        self.expires - self.issued
    }
}

/// The newest certificate that has been trusted for a while, or else the oldest. That while is a
/// quarter of the shortest lifetime in play, so it is over before any predecessor expires.
fn to_serve(all: &[Issued], now: i64, lifetime: i64) -> Option<&Issued> {
    let shortest = all.iter().map(Issued::lifetime).fold(lifetime, i64::min);
    all.iter()
        .rfind(|issued| now - issued.issued >= shortest / 4)
        .or(all.first())
}

pub struct CertRotator {
    client: Client,
    name: String,
    lifetime: Duration,
    outside_secret: Option<String>,
    metrics: Metrics,
    serving: Option<Issued>,
    /// What the Secret last held.
    remembered: Vec<Issued>,
}

impl CertRotator {
    pub fn new(client: Client, options: &Options, metrics: &Metrics) -> Self {
        Self {
            client,
            name: options.name.clone(),
            lifetime: options.certificate_lifetime,
            outside_secret: options.tls_secret.clone(),
            metrics: metrics.clone(),
            serving: None,
            remembered: Vec::new(),
        }
    }

    /// Waits until there is a certificate that the API server trusts.
    pub async fn first(&mut self) -> RustlsConfig {
        loop {
            if let Some(tls) = self.next().await {
                return tls;
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    /// Keeps `tls` current, and puts the trust back if the configurations lose it.
    pub async fn renew(mut self, tls: RustlsConfig) -> Infallible {
        loop {
            // What is being served may have been issued under another setting.
            let served = self
                .serving
                .as_ref()
                .filter(|_| self.outside_secret.is_none());
            let served = served.map_or(u64::MAX, |issued| issued.lifetime().unsigned_abs());
            let shorter = self
                .lifetime
                .min(Duration::from_secs(served))
                .max(SHORTEST_LIFETIME);
            tokio::time::sleep(LONGEST_PAUSE.min(shorter / 20)).await;
            if let Some(newer) = self.next().await {
                tls.reload_from_config(newer.get_inner());
            }
        }
    }

    /// The certificate to serve, if it is not the one being served.
    async fn next(&mut self) -> Option<RustlsConfig> {
        let step = async {
            let due = self.due().await?;
            if self.serving.as_ref() == Some(&due) {
                return Ok(None);
            }
            let tls =
                RustlsConfig::from_pem(due.certificate.clone().into(), due.key.clone().into())
                    .await?;
            tracing::info!(expires = due.expires, "serving a new certificate");
            self.metrics.certificate_expires.store(due.expires, Relaxed);
            self.serving = Some(due);
            anyhow::Ok(Some(tls))
        };
        step.await.unwrap_or_else(|error| {
            // Another replica has just done the same work.
            if !matches!(error.downcast_ref(), Some(kube::Error::Api(it)) if it.code == 409) {
                tracing::warn!(
                    error = format!("{error:#}"),
                    "cannot look after the webhook's certificate"
                );
            }
            None
        })
    }

    async fn due(&mut self) -> Result<Issued> {
        // Stand-ins belong to it, so it is kept even if it holds nothing.
        let own_secret = self.own_secret().await?;
        if let Some(name) = &self.outside_secret {
            let secret = Api::<Secret>::default_namespaced(self.client.clone())
                .get(name)
                .await?;
            let text = |key| String::from_utf8(secret.data.as_ref()?.get(key)?.0.clone()).ok();
            let (certificate, key) = text("tls.crt")
                .zip(text("tls.key"))
                .with_context(|| format!("the Secret {name} has no tls.crt and tls.key"))?;
            // Its issuer watches over its life.
            return Ok(Issued {
                issued: 0,
                expires: 0,
                certificate,
                key,
            });
        }
        let now = OffsetDateTime::now_utc().unix_timestamp();
        let lifetime = i64::try_from(self.lifetime.as_secs())?;
        let all = self.stored(own_secret, now, lifetime).await?;
        self.remembered.clone_from(&all);
        let bundle = ByteString(
            all.iter()
                .flat_map(|issued| issued.certificate.bytes())
                .collect(),
        );
        self.publish::<MutatingWebhookConfiguration>(&bundle)
            .await?;
        self.publish::<ValidatingWebhookConfiguration>(&bundle)
            .await?;
        to_serve(&all, now, lifetime)
            .cloned()
            .context("no certificate")
    }

    async fn own_secret(&self) -> Result<Secret> {
        let secrets = Api::<Secret>::default_namespaced(self.client.clone());
        if let Some(secret) = secrets
            .get_opt(&self.name)
            .await
            .context("reading the Secret")?
        {
            return Ok(secret);
        }
        // Helm knows its own by these marks. After an uninstall there is nothing to copy them from.
        let configurations = Api::<MutatingWebhookConfiguration>::all(self.client.clone());
        let mut sibling = configurations.get(&self.name).await?;
        sibling
            .annotations_mut()
            .retain(|key, _| key.starts_with("meta.helm.sh/"));
        let mut secret = Secret::default();
        secret.metadata.name = Some(self.name.clone());
        secret.labels_mut().clone_from(sibling.labels());
        secret.annotations_mut().clone_from(sibling.annotations());
        if !self.remembered.is_empty() {
            let stored = ByteString(serde_json::to_vec(&self.remembered)?);
            secret.data = Some([(KEY.into(), stored)].into());
        }
        tracing::warn!("putting back the webhook's Secret, which has been deleted");
        let params = PatchParams::apply("tranche-operator");
        let secret = secrets
            .patch(&self.name, &params, &Patch::Apply(secret))
            .await;
        secret.context("making the Secret again")
    }

    /// The live certificates, oldest first.
    async fn stored(&self, mut secret: Secret, now: i64, lifetime: i64) -> Result<Vec<Issued>> {
        let secrets = Api::<Secret>::default_namespaced(self.client.clone());
        let data = secret.data.get_or_insert_default();
        let stored = data
            .get(KEY)
            .and_then(|bytes| serde_json::from_slice::<Vec<Issued>>(&bytes.0).ok());
        let mut all = stored.unwrap_or_default();
        all.retain(|issued| issued.expires > now);
        if all
            .last()
            .is_none_or(|newest| now - newest.issued >= newest.lifetime().min(lifetime) / 2)
        {
            let host = format!("{}.{}.svc", self.name, self.client.default_namespace());
            all.push(Issued::new(&host, now, lifetime)?);
            data.insert(KEY.into(), ByteString(serde_json::to_vec(&all)?));
            // If another replica got there first this fails, and the next round takes its work.
            secrets
                .replace(&self.name, &PostParams::default(), &secret)
                .await
                .context("writing the Secret")?;
        }
        Ok(all)
    }

    async fn publish<K>(&self, bundle: &ByteString) -> Result<()>
    where
        K: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned,
    {
        let api = Api::<K>::all(self.client.clone());
        let current = json!(api.get(&self.name).await?);
        let webhooks = current["webhooks"].as_array().into_iter().flatten();
        let stale: Vec<_> = webhooks
            .filter(|webhook| webhook["clientConfig"]["caBundle"] != json!(bundle))
            .map(|webhook| json!({"name": webhook["name"], "clientConfig": {"caBundle": bundle}}))
            .collect();
        if !stale.is_empty() {
            let version = &current["metadata"]["resourceVersion"];
            let patch = json!({"metadata": {"resourceVersion": version}, "webhooks": stale});
            api.patch(
                &self.name,
                &PatchParams::default(),
                &Patch::Strategic(patch),
            )
            .await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_successor_takes_over_in_time_whatever_the_lifetime_has_become() {
        for (before, after) in [(100, 100), (100, 100_000), (100_000, 100)] {
            let all = [(0, before), (50, after)]
                .map(|(now, life)| Issued::new("host", now, life).unwrap());
            let served = |now| to_serve(&all, now, after).unwrap().issued;
            assert_eq!((served(74), served(75)), (0, 50));
        }
    }
}
