//! The parts of a Pod that say whether it asks for GPUs.

use std::collections::BTreeMap;

use serde::Deserialize;

pub(super) const PATH: &str = "api/v1/pods";
/// A limit on this, followed by the name of a device class, asks for devices of that class.
const DEVICE_CLASS: &str = "deviceclass.resource.kubernetes.io/";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Metadata {
    pub(super) namespace: String,
    pub(super) name: String,
    pub(super) uid: String,
    pub(super) deletion_timestamp: Option<String>,
    owner_references: Vec<Owner>,
}

#[derive(Deserialize)]
struct Owner {
    kind: String,
}

impl Metadata {
    pub(super) fn is_of_daemon_set(&self) -> bool {
        self.owner_references
            .iter()
            .any(|owner| owner.kind == "DaemonSet")
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Container {
    resources: Resources,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resources {
    /// A device cannot be requested without a limit.
    limits: BTreeMap<String, String>,
}

/// A pod's reference to a ResourceClaim, in its spec or in its status.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ClaimReference {
    pub(super) name: String,
    pub(super) resource_claim_name: Option<String>,
}

/// Not every resource of `nvidia.com` is a GPU: the Network Operator's adapters are there too.
fn is_gpu(resource: &str) -> bool {
    match resource.strip_prefix(DEVICE_CLASS) {
        Some(class) => class.ends_with("gpu.nvidia.com") || class == "mig.nvidia.com",
        None => resource.starts_with("nvidia.com/gpu") || resource.starts_with("nvidia.com/mig-"),
    }
}

/// Whether a node lists how many of this GPU resource it has. It does not for a device class, or
/// for such shares of a card as `nvidia.com/gpumem`.
pub(super) fn is_counted_gpu(resource: &str) -> bool {
    let prefixes = ["nvidia.com/gpu.", "nvidia.com/mig-"];
    resource == "nvidia.com/gpu" || prefixes.iter().any(|prefix| resource.starts_with(prefix))
}

/// A number of devices. The server writes a thousand as `1k`.
pub(super) fn count(quantity: &str) -> Option<u64> {
    match quantity.strip_suffix('k') {
        Some(thousands) => thousands.parse::<u64>().ok()?.checked_mul(1000),
        None => quantity.parse().ok(),
    }
}

impl Container {
    fn gpus(&self) -> impl Iterator<Item = (&str, u64)> {
        let limits = self.resources.limits.iter();
        limits
            .filter(|(resource, _)| is_gpu(resource))
            .map(|(resource, quantity)| (resource.as_str(), count(quantity).unwrap_or(1)))
            .filter(|(_, count)| *count > 0)
    }
}

/// The least that a pod needs of each GPU resource. Init containers run one at a time, and first.
pub(super) fn gpus_needed<'a>(
    containers: &'a [Container],
    init_containers: &'a [Container],
) -> BTreeMap<&'a str, u64> {
    let mut needed = BTreeMap::<&str, u64>::new();
    for (resource, count) in containers.iter().flat_map(Container::gpus) {
        let total = needed.entry(resource).or_default();
        *total = total.saturating_add(count);
    }
    for (resource, count) in init_containers.iter().flat_map(Container::gpus) {
        let total = needed.entry(resource).or_default();
        *total = count.max(*total);
    }
    needed
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn gpus_are_told_from_nvidias_other_devices() {
        for (resource, quantity, is_job) in [
            ("nvidia.com/gpu", "1", true),
            ("nvidia.com/gpu", "0", false),
            ("nvidia.com/gpu.shared", "1k", true),
            ("nvidia.com/gpumem", "3Ki", true),
            ("nvidia.com/mig-1g.10gb", "2", true),
            (
                "deviceclass.resource.kubernetes.io/gpu.nvidia.com",
                "1",
                true,
            ),
            ("deviceclass.resource.kubernetes.io/dra.net", "1", false),
            ("nvidia.com/hostdev", "1", false),
            ("cpu", "100m", false),
        ] {
            let container = json!({"resources": {"limits": {resource: quantity}}});
            let containers = [Container::deserialize(container).unwrap()];
            assert_eq!(
                !gpus_needed(&containers, &[]).is_empty(),
                is_job,
                "{resource}"
            );
            assert_eq!(
                !gpus_needed(&[], &containers).is_empty(),
                is_job,
                "{resource}"
            );
        }
    }
}
