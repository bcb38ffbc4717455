//! Requests to the API server, with a timeout and short errors.

use std::{fmt::Debug, time::Duration};

use anyhow::{Context, Result, bail};
use kube::{Api, Client, api::ListParams, core::NamespaceResourceScope};
use serde::de::DeserializeOwned;
use tranche_runtime::Lenient;

use crate::model::snapshot::Scope;

pub const UNAUTHORIZED: u16 = 401;
pub const FORBIDDEN: u16 = 403;
pub const NOT_FOUND: u16 = 404;

/// A cluster, as one user sees it.
pub struct Cluster {
    pub client: Client,
    pub namespace: String,
    pub address: String,
    pub request_timeout: Duration,
}

/// An error that the API server answered with, as opposed to a failure to reach it.
#[derive(Debug, thiserror::Error)]
#[error("{message}")]
struct ApiError {
    code: u16,
    message: String,
}

/// The HTTP status of an error, if the API server answered.
pub fn status_code(error: &anyhow::Error) -> Option<u16> {
    error.downcast_ref::<ApiError>().map(|error| error.code)
}

/// Turns "forbidden" and "not found" into None.
pub fn if_visible<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if matches!(status_code(&error), Some(FORBIDDEN | NOT_FOUND)) => Ok(None),
        result => result.map(Some),
    }
}

/// Lower-cases a name, and checks that it is safe in a URL's path and in a selector.
pub fn checked_name(name: &str) -> Result<String> {
    let is_allowed =
        |character: char| character.is_ascii_alphanumeric() || "-.".contains(character);
    let is_name = name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(is_allowed);
    is_name
        .then(|| name.to_lowercase())
        .with_context(|| format!("{name:?} is not a Kubernetes name"))
}

impl Cluster {
    /// Waits for the answer to one request.
    pub async fn send<T>(&self, request: impl Future<Output = kube::Result<T>>) -> Result<T> {
        let address = &self.address;
        let Ok(answer) = tokio::time::timeout(self.request_timeout, request).await else {
            let timeout = humantime::format_duration(self.request_timeout);
            bail!("{address} did not answer in {timeout}");
        };
        match answer {
            Ok(answer) => Ok(answer),
            Err(kube::Error::Api(status)) => bail!(ApiError {
                code: status.code,
                message: status.message.trim().into(),
            }),
            Err(error) => {
                let error = anyhow::Error::from(error);
                bail!("cannot reach {address}: {}", error.root_cause())
            }
        }
    }

    /// Lists objects, with as much of each as can be parsed, so that a bad one hides no other.
    pub async fn list<K>(&self, api: Api<K>, params: ListParams) -> Result<Vec<K>>
    where
        K: kube::Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        let listed = self.send(Lenient::api(api).list(&params)).await?;
        let readable = listed.into_iter().filter_map(Lenient::into_readable);
        Ok(readable.collect())
    }

    /// The same, but empty if the user may not list them.
    pub async fn list_if_visible<K>(&self, api: Api<K>, params: ListParams) -> Result<Vec<K>>
    where
        K: kube::Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
    {
        Ok(if_visible(self.list(api, params).await)?.unwrap_or_default())
    }

    /// One kind of object, in the chosen namespace.
    pub fn namespaced<K>(&self) -> Api<K>
    where
        K: kube::Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    /// One kind of object, in the whole cluster.
    pub fn all<K: kube::Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    pub fn scoped<K>(&self, scope: Scope) -> Api<K>
    where
        K: kube::Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    {
        match scope {
            Scope::OneNamespace => self.namespaced(),
            Scope::AllNamespaces => self.all(),
        }
    }
}

/// Runs a command that talks to a cluster.
pub fn block_on<T>(command: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    let result = runtime.block_on(command);
    // A credential plugin or a name lookup may still be hanging.
    runtime.shutdown_background();
    result
}
