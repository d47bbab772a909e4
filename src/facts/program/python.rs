//! A Python interpreter and the packages that are installed for it.

use std::path::{Path, PathBuf};

use super::interpreter::{ActiveEnvironment, LookupContext};
use super::invocation::PythonInvocation;
use super::search_path::SearchPath;
use super::torch::{self, InstalledTorch};
use crate::request::Request;

#[derive(Clone, Debug, Default)]
pub struct Python {
    pub path: PathBuf,
    pub torch: Option<InstalledTorch>,
    /// The installed accelerate's version.
    pub accelerate: Option<String>,
    /// Another GPU framework is installed, so torch may be used only to load data.
    pub has_other_framework: bool,
    /// The active environment, if this interpreter is not part of it.
    pub outside_of: Option<ActiveEnvironment>,
}

/// What is installed for the interpreter at `path`, unless that is a script that could start any Python.
pub fn inspect(
    path: &Path,
    invocation: &PythonInvocation,
    request: &Request,
    context: &LookupContext,
) -> Option<Python> {
    let path = context.resolve_shim(path)?;
    let packages = SearchPath::of(&path, invocation, context)?;
    let other_frameworks = ["jax", "tensorflow", "cupy", "paddle", "mxnet"];
    Some(Python {
        torch: torch::collect(&packages, request),
        accelerate: packages.version_of("accelerate"),
        has_other_framework: other_frameworks.iter().any(|name| packages.package(name).is_some()),
        outside_of: context.environment_without(&path),
        path,
    })
}
