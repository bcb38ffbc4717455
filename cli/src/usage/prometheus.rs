//! Queries to Prometheus's HTTP API.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use http::{Request, Uri, header::CONTENT_TYPE};
use kube::{Client, Config, client::Body};
use serde::Deserialize;
use serde_json::json;

use super::period::{Period, Time};

/// Longer than Prometheus's own limit, whose error says more.
const TIMEOUT: Duration = Duration::from_secs(180);
/// What people copy from a browser or another tool along with the address.
const PAGES: [&str; 4] = ["/api/v1/query", "/api/v1", "/graph", "/query"];

pub type Labels = BTreeMap<String, String>;

#[derive(Deserialize)]
struct Answer {
    error: Option<String>,
    #[serde(default)]
    warnings: Vec<String>,
    data: Option<Data>,
}

#[derive(Deserialize)]
struct Data {
    result: Vec<Series>,
}

#[derive(Deserialize)]
struct Series {
    metric: Labels,
    value: Option<(f64, String)>,
    #[serde(default)]
    values: Vec<(f64, String)>,
}

pub struct Prometheus {
    /// It is an ordinary HTTP client, with TLS and credentials.
    client: Client,
    /// Without any password.
    pub address: String,
    /// The labels that every series must have.
    labels: Vec<(String, String)>,
}

impl Prometheus {
    pub fn new(url: &str, token: Option<String>, labels: Vec<(String, String)>) -> Result<Self> {
        let url = url.trim();
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        let (credentials, rest) = match rest.split_once('@') {
            Some((credentials, rest)) if !credentials.contains('/') => {
                (credentials.split_once(':'), rest)
            }
            _ => (None, rest),
        };
        let rest = rest
            .split(['?', '#'])
            .next()
            .unwrap_or_default()
            .trim_end_matches('/');
        let page = PAGES.iter().find_map(|page| rest.strip_suffix(page));
        let address = format!("{}://{}", scheme.to_lowercase(), page.unwrap_or(rest));
        let uri = address.parse::<Uri>().ok();
        let uri = uri.filter(|uri| matches!(uri.scheme_str(), Some("http" | "https")));
        let mut config = Config::new(uri.with_context(|| {
            format!("--prometheus: {address:?} is not an address such as http://localhost:9090")
        })?);
        config.default_retry = false;
        config.auth_info.token = token.map(|token| token.trim().to_owned().into());
        if let Some((user, password)) = credentials {
            config.auth_info.username = Some(user.into());
            config.auth_info.password = Some(password.to_owned().into());
        }
        let client =
            Client::try_from(config).with_context(|| format!("cannot connect to {address}"))?;
        Ok(Self {
            client,
            address,
            labels,
        })
    }

    /// The selector of a metric's series, or of only those of one namespace.
    pub fn selector(&self, metric: &str, namespace: Option<&str>) -> String {
        let labels = self
            .labels
            .iter()
            .map(|(key, value)| (key.as_str(), value.as_str()));
        let labels = labels.chain(namespace.map(|name| ("namespace", name)));
        // PromQL reads a string as JSON writes it.
        let matchers: Vec<_> = labels
            .map(|(key, value)| format!("{key}={}", json!(value)))
            .collect();
        format!("{metric}{{{}}}", matchers.join(","))
    }

    /// The value of each series at one time.
    pub async fn instant(&self, query: &str, time: Time) -> Result<Vec<(Labels, f64)>> {
        let all = self.ask("query", query, &[("time", time)]).await?;
        let read = |series: Series| {
            let value = series
                .value
                .and_then(|(_, value)| value.parse::<f64>().ok());
            let value = value.filter(|value| value.is_finite());
            Ok((
                series.metric,
                value.context("Prometheus gave a value that is not a number")?,
            ))
        };
        all.into_iter().map(read).collect()
    }

    /// The times, `step` apart, at which each series has a value.
    pub async fn times(
        &self,
        query: &str,
        period: Period,
        step: Time,
    ) -> Result<Vec<(Labels, Vec<Time>)>> {
        let times = [
            ("start", period.since),
            ("end", period.until),
            ("step", step),
        ];
        let all = self.ask("query_range", query, &times).await?;
        let read = |series: Series| {
            #[allow(clippy::cast_possible_truncation, reason = "they are whole seconds")]
            let times = series.values.iter().map(|(time, _)| *time as Time);
            (series.metric, times.collect())
        };
        Ok(all.into_iter().map(read).collect())
    }

    async fn ask(&self, path: &str, query: &str, times: &[(&str, Time)]) -> Result<Vec<Series>> {
        let address = &self.address;
        let form = form_urlencoded::Serializer::new(String::new())
            .append_pair("query", query)
            .extend_pairs(times.iter().map(|(key, time)| (key, time.to_string())))
            .finish();
        let request = Request::post(format!("/api/v1/{path}"))
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
            .body(Body::from(form.into_bytes()))?;
        let exchange = async {
            let (head, body) = self.client.send(request).await?.into_parts();
            anyhow::Ok((head.status, body.collect_bytes().await?))
        };
        let (status, body) = tokio::time::timeout(TIMEOUT, exchange)
            .await
            .with_context(|| format!("{address} did not answer"))?
            .map_err(|error| anyhow!("cannot reach {address}: {}", error.root_cause()))?;
        if [401, 403].contains(&status.as_u16()) {
            bail!(
                "{address} answered {status}; set TRANCHE_PROMETHEUS_TOKEN, or put USER:PASSWORD@ in the address"
            );
        }
        match serde_json::from_slice(&body) {
            Ok(Answer {
                error: Some(error), ..
            }) => bail!("{address} refused a query: {error}"),
            Ok(Answer {
                data: Some(data),
                warnings,
                ..
            }) => {
                // Thanos and others warn when a part of their storage did not answer.
                ensure!(
                    warnings.is_empty(),
                    "{address} may have left data out: {}",
                    warnings.join("; ")
                );
                Ok(data.result)
            }
            _ => {
                bail!("{address} answered {status}, and not as Prometheus does; check the address")
            }
        }
    }
}
