//! Reads ResourceClaims, to tell those that hold a GPU from those for other devices or for
//! monitoring.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::Value;

use super::FEW;
use super::api::{Api, Freshness, escaped};
use crate::Error;

const GROUP: &str = "apis/resource.k8s.io";
/// NVIDIA's driver for whole cards and MIG devices.
const GPU_DRIVER: &str = "gpu.nvidia.com";

#[derive(Clone, Deserialize, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct ClaimName {
    pub(super) namespace: String,
    pub(super) name: String,
}

/// What a claim gives its pod. Of a pod's several claims, the greatest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Grant {
    /// Other devices, or admin access, with which the GPU Operator's own pods watch the cards.
    NoGpu,
    NothingYet,
    /// The claim cannot be read, so it may be for a GPU.
    Unknown,
    Gpu,
}

#[derive(Deserialize)]
struct Claim {
    metadata: ClaimName,
    #[serde(default)]
    status: Status,
}

#[derive(Default, Deserialize)]
struct Status {
    allocation: Option<Allocation>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Allocation {
    devices: Devices,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Devices {
    results: Vec<Device>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    driver: String,
    admin_access: Option<bool>,
}

impl Claim {
    fn grant(&self) -> Grant {
        let Some(allocation) = &self.status.allocation else {
            return Grant::NothingYet;
        };
        let is_gpu =
            |device: &Device| device.driver == GPU_DRIVER && device.admin_access != Some(true);
        if allocation.devices.results.iter().any(is_gpu) {
            Grant::Gpu
        } else {
            Grant::NoGpu
        }
    }
}

/// What the named claims grant. One that cannot be read is left out.
pub(super) fn grants(
    api: &mut Api,
    names: &BTreeSet<ClaimName>,
) -> Result<BTreeMap<ClaimName, Grant>, Error> {
    let claims = match read(api, names) {
        Ok(claims) => claims,
        Err(error) if error.is_transient() => return Err(error),
        // A role written for an earlier release has no right to claims. Only their pods' nodes
        // are affected, so the look goes on.
        Err(_) => Vec::new(),
    };
    let grants = claims
        .iter()
        .map(|claim| (claim.metadata.clone(), claim.grant()));
    Ok(grants.collect())
}

fn read(api: &mut Api, names: &BTreeSet<ClaimName>) -> Result<Vec<Claim>, Error> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    // It is v1 from Kubernetes 1.34 on. The beta versions have the same status.
    let group: Value = api.get(GROUP)?.unwrap_or_default();
    let Some(version) = group["preferredVersion"]["version"].as_str() else {
        return Ok(Vec::new());
    };
    let root = format!("{GROUP}/{}", escaped(version));
    if names.len() > FEW {
        return api.list(&format!("{root}/resourceclaims"), "", Freshness::Latest);
    }
    let mut claims = Vec::new();
    for claim in names {
        let namespace = escaped(&claim.namespace);
        let name = escaped(&claim.name);
        claims.extend(api.get(&format!(
            "{root}/namespaces/{namespace}/resourceclaims/{name}"
        ))?);
    }
    Ok(claims)
}
