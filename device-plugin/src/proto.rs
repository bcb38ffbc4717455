//! The kubelet's protocols, generated from the files in `proto/`.

#![allow(
    clippy::all,
    clippy::cast_possible_wrap,
    missing_docs,
    dead_code,
    reason = "generated"
)]

tonic::include_proto!("v1beta1");
tonic::include_proto!("v1");

pub mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}

pub mod plugin_registration {
    tonic::include_proto!("pluginregistration");
}
