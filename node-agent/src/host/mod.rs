//! The machine itself: its driver, its cards and the files of pools. Nothing here knows Kubernetes.

mod root;

#[cfg(test)]
pub(crate) use root::tests;
pub(crate) use root::{Host, under};

pub use crate::{
    driver,
    libraries::{Libraries, python_variables},
    pool_files, self_test,
};
